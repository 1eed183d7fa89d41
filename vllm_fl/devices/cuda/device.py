"""The ``Device`` for NVIDIA GPUs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vllm_fl._errors import SetupError
from vllm_fl.device import Device
from vllm_fl.devices.cuda import VISIBLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Card(NamedTuple):
    """A GPU's properties, as NVML reports them."""

    name: str
    capability: tuple[int, int]
    memory: int
    uuid: str
    id: int
    """The driver's number for it."""


@contextmanager
def _nvml() -> Iterator[Any]:
    """Open NVML.

    We avoid CUDA, since a process that has initialised it can no longer fork a worker.
    """
    from vllm.utils.import_utils import import_pynvml

    nvml = import_pynvml()
    nvml.nvmlInit()
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


@cache
def physical_card(id: int) -> Card:
    """Return the GPU with this driver index."""
    with _nvml() as nvml:
        if not 0 <= id < (count := nvml.nvmlDeviceGetCount()):
            raise SetupError(f"there is no GPU {id}: this machine has {count}.")
        handle = nvml.nvmlDeviceGetHandleByIndex(id)
        return Card(
            nvml.nvmlDeviceGetName(handle),
            tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            int(nvml.nvmlDeviceGetMemoryInfo(handle).total),
            nvml.nvmlDeviceGetUUID(handle),
            id,
        )


@cache
def physical_id(entry: str) -> int:
    """Return the driver index for a number or a UUID prefix in ``CUDA_VISIBLE_DEVICES``."""
    entry = entry.strip()
    if entry.removeprefix("-").isdigit():
        return int(entry)
    with _nvml() as nvml:
        if entry.startswith("MIG-"):
            part = nvml.nvmlDeviceGetHandleByUUID(entry)
            return int(
                nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))
            )
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        uuids = [nvml.nvmlDeviceGetUUID(handle) for handle in handles]
    found = [id for id, uuid in enumerate(uuids) if entry and uuid.startswith(entry)]
    if len(found) != 1:
        raise SetupError(
            f"{entry!r} names {len(found)} of this machine's GPUs: {', '.join(uuids)}."
        )
    return found[0]


def card(index: int = 0) -> Card:
    """Return the GPU that torch numbers ``index``. Not cached, since Ray sets the variable late."""
    visible = os.environ.get(VISIBLE)
    if not visible:  # empty in a Ray driver, whose workers will see the cards
        return physical_card(index)
    entries = visible.split(",")
    if index >= len(entries):
        raise SetupError(f"{VISIBLE}={visible} lists fewer than {index + 1} GPUs.")
    return physical_card(physical_id(entries[index]))


class CUDA(Device):
    """An NVIDIA GPU, through ``torch.cuda``."""

    type = "cuda"
    dispatch_key = "CUDA"
    collectives = "nccl"
    vendor_kernels = "vllm_fl.devices.cuda.kernels"
    reference_kernels = "vllm_fl.devices.cuda.reference"

    @property
    def module(self) -> Any:
        return torch.cuda

    def dtypes(self) -> list[torch.dtype]:
        newer = [torch.bfloat16] if card().capability >= (8, 0) else []
        return [*newer, torch.float16, torch.float32]

    def name(self, index: int = 0) -> str:
        return card(index).name

    def activate(self, index: int, vllm_config: VllmConfig) -> torch.device:
        if not 0 <= index < (count := torch.cuda.device_count()):
            raise SetupError(
                f"a worker needs a GPU of its own, number {index}, and torch sees {count}: "
                f"check --tensor-parallel-size, --device-ids and {VISIBLE}."
            )
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    def runs_triton(self) -> bool:
        return True

    def layer_operators(self) -> tuple[str, ...]:
        return ()
