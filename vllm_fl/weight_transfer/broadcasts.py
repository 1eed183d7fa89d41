"""Broadcasts of bytes from rank 0, over gloo or HCCL, apart from any other process group."""

from __future__ import annotations

import mmap
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from vllm_fl.weight_transfer import control
from vllm_fl.weight_transfer.errors import Disconnected, WeightTransferError, within

_LARGE = 32 << 20


class Broadcasts:
    name: ClassVar[str]
    packs_up_to: ClassVar[float]
    """The size in bytes above which copying a tensor costs more than a broadcast of its own."""

    device: torch.device

    def __init__(self, store: Any, rank: int, world_size: int, timeout: float) -> None:
        self._timeout = timeout
        self._options = dist.BroadcastOptions()
        self._options.rootRank = 0
        self._options.timeout = timedelta(seconds=timeout)
        self._group = self._create(store, rank, world_size)

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def broadcast(self, buffer: torch.Tensor) -> None:
        try:
            if buffer.numel():
                self._broadcast(buffer)
            return
        except RuntimeError as error:
            # Only the text is kept: a traceback would hold the group's connections open.
            cause = str(error).partition("\n")[0]
        raise Disconnected(
            f"the other side has gone, or did not finish a broadcast {within(self._timeout)}: "
            f"{cause}"
        )

    def close(self) -> None:
        self._group = None

    def _create(self, store: Any, rank: int, world_size: int) -> Any:
        raise NotImplementedError

    def _broadcast(self, buffer: torch.Tensor) -> None:
        self._group.broadcast([buffer], self._options).wait()


class Gloo(Broadcasts):
    name = "gloo"
    packs_up_to = 1 << 18
    device = torch.device("cpu")

    def empty(self, nbytes: int) -> torch.Tensor:
        return host_buffer(nbytes)

    def _create(self, store: Any, rank: int, world_size: int) -> Any:
        return dist.ProcessGroupGloo(store, rank, world_size, self._options.timeout)


class HCCL(Broadcasts):
    name = "hccl"
    packs_up_to = float("inf")

    def _create(self, store: Any, rank: int, world_size: int) -> Any:
        c10d: Any = dist.distributed_c10d
        plugin = c10d.Backend._plugins.get("HCCL")
        if plugin is None:
            raise WeightTransferError("the engine uses HCCL, so this process needs torch_npu")
        self.device = torch.device("npu", torch.get_device_module("npu").current_device())
        if plugin.extended_api:
            options = c10d._DistributedBackendOptions()
            options.store, options.timeout = store, self._options.timeout
            options.group_rank, options.group_size = rank, world_size
            options.group_id = store.get("name").decode()
            backend = plugin.creator_fn(options, None)
        else:
            backend = plugin.creator_fn(store, rank, world_size, self._options.timeout)
        if isinstance(backend, c10d.ProcessGroup):
            return backend
        group = c10d.ProcessGroup(store, rank, world_size)
        group._set_default_backend(group.BackendType.CUSTOM)
        group._register_backend(self.device, group.BackendType.CUSTOM, backend)
        return group

    def _broadcast(self, buffer: torch.Tensor) -> None:
        # wait() alone only orders streams, and the next synchronisation would have no limit.
        work = self._group.broadcast([buffer], self._options)
        deadline = time.monotonic() + self._timeout
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError("HCCL is still waiting")
            time.sleep(1e-4)
        work.wait()


BACKENDS: dict[str, type[Broadcasts]] = {kind.name: kind for kind in (Gloo, HCCL)}


def host_buffer(nbytes: int) -> torch.Tensor:
    """malloc maps a large block anew each time, and small pages then take longer than the copy."""
    if nbytes < _LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def host_store(address: str, timeout: float) -> tuple[Any, int]:
    """The store through which a group forms, and its port. It listens on this address only."""
    listener = control.listen(address, 0)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    store.set("name", f"weights-{uuid.uuid4().hex[:16]}")
    return store, port


def join_store(address: str, port: int, timeout: float) -> Any:
    return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout), use_libuv=False)
