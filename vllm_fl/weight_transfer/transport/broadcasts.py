"""Broadcasts of bytes from rank 0, in a process group of their own."""

from __future__ import annotations

import pkgutil
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from vllm_fl import _vendors
from vllm_fl.weight_transfer.errors import Disconnected, WeightTransferError, within
from vllm_fl.weight_transfer.transport import control
from vllm_fl.weight_transfer.transport.memory import Buffers

_WINDOW = 32 << 20
"""Bytes under way, above which no further broadcast starts."""


class Broadcasts(ABC):
    """A pipeline of broadcasts. Several are in flight, so that each one's latency is hidden."""

    name: ClassVar[str]
    packs_up_to: ClassVar[float]
    """The size in bytes above which copying a tensor costs more than a broadcast of its own."""

    device: torch.device

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        self._group = self._create(store, rank, world_size)
        self._under_way: deque[tuple[torch.Tensor, list[dist.Work]]] = deque()
        self._bytes = 0
        self.buffers = Buffers(self.device)
        # Broadcast once now, since some backends connect only on first use.
        self.start(torch.zeros(1, dtype=torch.uint8, device=self.device))
        self.finish_all()

    @property
    def full(self) -> bool:
        return self._bytes >= _WINDOW

    def start(self, buffer: torch.Tensor) -> None:
        self._bytes += len(buffer)
        self._guard(
            lambda: self._under_way.append((buffer, self._start(buffer) if len(buffer) else []))
        )

    def finish_oldest(self) -> torch.Tensor:
        self._guard(lambda: [self._wait(work) for work in self._under_way[0][1]])
        buffer = self._under_way.popleft()[0]
        self._bytes -= len(buffer)
        return buffer

    def finish_all(self) -> None:
        while self._under_way:
            self.finish_oldest()

    def close(self) -> None:
        self._under_way.clear()
        self._group = None

    def _guard(self, action: Callable[[], object]) -> None:
        try:
            action()
            return
        except RuntimeError as error:
            # Only the text is kept: a traceback would hold the group's connections open.
            cause = str(error).partition("\n")[0]
        limit = within(self._timeout.total_seconds())
        raise Disconnected(
            f"the other side has gone, or did not finish a transfer {limit}: {cause}"
        )

    @abstractmethod
    def _create(self, store: dist.Store, rank: int, world_size: int) -> Any: ...

    @abstractmethod
    def _start(self, buffer: torch.Tensor) -> list[dist.Work]: ...

    @abstractmethod
    def _wait(self, work: dist.Work) -> None: ...


class Gloo(Broadcasts):
    """Broadcasts over gloo, from and to host memory."""

    name = "gloo"
    packs_up_to = 1 << 18
    device = torch.device("cpu")

    def _create(self, store: dist.Store, rank: int, world_size: int) -> Any:
        return dist.ProcessGroupGloo(store, rank, world_size, self._timeout)

    def _start(self, buffer: torch.Tensor) -> list[dist.Work]:
        # Use send and recv: each gloo broadcast takes a thread, so only two could be in flight.
        if self._group.rank():
            return [self._group.recv([buffer], 0, 0)]
        return [self._group.send([buffer], rank, 0) for rank in range(1, self._group.size())]

    def _wait(self, work: dist.Work) -> None:
        work.wait(self._timeout)


def by_name(name: str) -> type[Broadcasts]:
    """Return the ``Broadcasts`` class for the backend that an engine's workers have named."""
    if name == Gloo.name:
        return Gloo
    for transport in _vendors.transports("nccl"):
        if transport.name == name:
            kind: type[Broadcasts] = pkgutil.resolve_name(transport.carrier)
            return kind
    raise WeightTransferError(f"the engine uses {name}, and no device package here provides that")


def host_store(address: str, timeout: float) -> tuple[dist.Store, int]:
    """Start the ``TCPStore`` through which a group forms, on this address only.

    Returns its port too.
    """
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


def join_store(address: str, port: int, timeout: float) -> dist.Store:
    """Connect to the trainer's ``TCPStore``."""
    return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout), use_libuv=False)
