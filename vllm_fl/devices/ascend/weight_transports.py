"""Weight transfer transports for Ascend: HCCL broadcasts, and torch_npu's IPC handles."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from vllm_fl import settings
from vllm_fl.devices.ascend.chips import VISIBLE
from vllm_fl.weight_transfer.errors import WeightTransferError
from vllm_fl.weight_transfer.protocol import Spec, Weight
from vllm_fl.weight_transfer.transport.broadcasts import Broadcasts
from vllm_fl.weight_transfer.transport.memory import Handle, host

_NPU_DEVICE_ARGUMENT = 6
_RANK_TABLE = "RANK_TABLE_FILE"


class HCCL(Broadcasts):
    """Broadcasts over an HCCL process group of their own."""

    name = "hccl"
    packs_up_to = float("inf")

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        # Given a rank table, torch_npu would connect this group among the ranks of that table. It
        # reads the variable at the first broadcast, which the constructor makes.
        with settings.hidden(_RANK_TABLE):
            super().__init__(store, rank, world_size, timeout)

    def _create(self, store: dist.Store, rank: int, world_size: int) -> Any:
        c10d: Any = dist.distributed_c10d
        plugin = c10d.Backend._plugins.get("HCCL")
        if plugin is None:
            raise WeightTransferError("the engine uses HCCL, so this process needs torch_npu")
        self.device = torch.device("npu", torch.get_device_module("npu").current_device())
        if plugin.extended_api:
            options = c10d._DistributedBackendOptions()
            options.store, options.timeout = store, self._timeout
            options.group_rank, options.group_size = rank, world_size
            # With an empty list, torch_npu would take this group for the process's world group.
            options.global_ranks_in_group = list(range(world_size))
            options.group_id = store.get("name").decode()
            backend = plugin.creator_fn(options, None)
        else:
            backend = plugin.creator_fn(store, rank, world_size, self._timeout)
        if isinstance(backend, c10d.ProcessGroup):
            return backend
        group = c10d.ProcessGroup(store, rank, world_size)
        group._set_default_backend(group.BackendType.CUSTOM)
        for device in c10d.Backend.backend_capability["hccl"]:
            group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
        return group

    def _start(self, buffer: torch.Tensor) -> list[dist.Work]:
        return [self._group.broadcast(buffer, 0)]

    def _wait(self, work: dist.Work) -> None:
        # wait() alone only orders streams, and the next synchronisation would have no limit.
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError("HCCL is still waiting")
            time.sleep(1e-4)
        work.wait()


class NPUMemory:
    """Device memory, shared by torch_npu's inter-process handles."""

    device_type: ClassVar[str] = "npu"

    def place(self) -> str:
        index = self._index()
        visible = os.environ.get(VISIBLE)
        return f"{host()}/npu:{visible.split(',')[index].strip() if visible else index}"

    def pick(self, handle: Handle) -> Any:
        """Return this NPU's entry, or else that of another NPU of this host."""
        near = (entry for place, entry in handle.items() if place.startswith(f"{host()}/npu:"))
        return handle.get(self.place()) or next(near, None)

    @contextmanager
    def buffer(self, nbytes: int) -> Iterator[tuple[torch.Tensor, Handle]]:
        tensor = torch.empty(max(nbytes, 1), dtype=torch.uint8, device=f"npu:{self._index()}")
        yield tensor, self._export(tensor)

    @contextmanager
    def share(self, weights: Sequence[Weight]) -> Iterator[list[Handle]]:
        kept = [tensor.detach().to(f"npu:{self._index()}").contiguous() for _, tensor in weights]
        yield [self._export(tensor) for tensor in kept]

    def attach(self, entry: Any) -> torch.Tensor:
        if len(entry) == 2:  # up to vLLM 0.21 it is (function, arguments); we call our own
            entry = entry[1]
        arguments = [_from_json(argument) for argument in entry]
        arguments[_NPU_DEVICE_ARGUMENT] = self._index()
        tensor: torch.Tensor = _npu_reductions().rebuild_npu_tensor(*arguments)
        return tensor

    def synchronize(self) -> None:
        torch.get_device_module("npu").synchronize()

    def _index(self) -> int:
        return int(torch.get_device_module("npu").current_device())

    def _export(self, tensor: torch.Tensor) -> Handle:
        _npu_reductions()
        reductions: Any = importlib.import_module("torch.multiprocessing.reductions")
        _, arguments = reductions.reduce_tensor(tensor)
        return {self.place(): [_to_json(argument) for argument in arguments]}


def _npu_reductions() -> Any:
    try:
        return importlib.import_module("torch_npu.multiprocessing.reductions")
    except ImportError as error:
        raise WeightTransferError(
            f"NPU IPC needs a torch_npu that can share tensors between processes: {error}"
        ) from error


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, type):
        return {"class": value.__name__}
    return list(value) if isinstance(value, tuple) else value


def _from_json(value: Any) -> Any:
    match value:
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"dtype": name}:
            return Spec.parse("the IPC handle", name, ()).dtype
        case {"class": name}:
            classes = (torch.Tensor, torch.TypedStorage, torch.UntypedStorage)
            return {known.__name__: known for known in classes}[name]
    return tuple(value) if isinstance(value, list) else value
