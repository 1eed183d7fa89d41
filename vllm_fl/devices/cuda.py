"""An NVIDIA GPU as a device."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from vllm_fl import _machine
from vllm_fl.devices.base import Device


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


@cache
def card(index: int = 0) -> Card:
    """Asked through NVML: a process that has initialised CUDA can no longer fork a worker."""
    from vllm.utils.import_utils import import_pynvml

    nvml = import_pynvml()
    nvml.nvmlInit()
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(index))
        return Card(
            nvml.nvmlDeviceGetName(handle),
            tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            int(nvml.nvmlDeviceGetMemoryInfo(handle).total),
        )
    finally:
        nvml.nvmlShutdown()


class CUDA(Device):
    type = "cuda"
    dispatch_key = "CUDA"
    collectives = "nccl"
    vendor_kernels = "vllm_fl.ops.backends.cuda"

    @property
    def module(self) -> Any:
        return torch.cuda

    def dtypes(self) -> list[torch.dtype]:
        newer = [torch.bfloat16] if card().capability >= (8, 0) else []
        return [*newer, torch.float16, torch.float32]

    def name(self, index: int = 0) -> str:
        return card(index).name

    def activate(self, local_rank: int, vllm_config: Any) -> torch.device:
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def runs_triton(self) -> bool:
        return True

    def has_vllm_kernels(self) -> bool:
        return _machine.vllm_has_kernels()
