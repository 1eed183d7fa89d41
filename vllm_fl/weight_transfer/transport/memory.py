"""Memory that two processes of one host can map: the host's own, or a device's.

A handle maps a place, ``host/cpu`` or ``host/npu:3``, to plain JSON data.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import pkgutil
import socket
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias
from weakref import WeakValueDictionary

import torch

from vllm_fl import _vendors
from vllm_fl._errors import some
from vllm_fl.weight_transfer.errors import WeightTransferError
from vllm_fl.weight_transfer.protocol import Spec, Weight, layout

Handle: TypeAlias = dict[str, Any]

_FILE_PREFIX = "vllm-fl-weights-"
# Linux's memfd constants. conda's Python, which is common on Ascend, was built without them.
_CLOSE_ON_EXEC, _ALLOW_SEALING, _ADD_SEALS, _SEAL_SHRINK = 1, 2, 1033, 2


class Memory(Protocol):
    """A kind of memory that a trainer can share with workers on its host."""

    device_type: ClassVar[str]

    def place(self) -> str: ...

    def pick(self, handle: Handle) -> Any:
        """The entry that this process can attach, or ``None``."""

    def buffer(self, nbytes: int) -> AbstractContextManager[tuple[torch.Tensor, Handle]]: ...

    def share(self, weights: Sequence[Weight]) -> AbstractContextManager[list[Handle]]: ...

    def attach(self, entry: Any) -> torch.Tensor: ...

    def synchronize(self) -> None: ...


class SharedMemory:
    """Host memory in a ``memfd`` file, opened through ``/proc``.

    It is freed even if its users are killed.
    """

    device_type: ClassVar[str] = "cpu"

    def __init__(self) -> None:
        self._mapped: WeakValueDictionary[str, mmap.mmap] = WeakValueDictionary()

    def place(self) -> str:
        return f"{host()}/cpu"

    def pick(self, handle: Handle) -> Any:
        return handle.get(self.place())

    @contextmanager
    def buffer(self, nbytes: int) -> Iterator[tuple[torch.Tensor, Handle]]:
        token = uuid.uuid4().hex
        file = _nameless_file(_FILE_PREFIX + token)
        try:
            os.ftruncate(file, max(nbytes, 1))
            fcntl.fcntl(file, _ADD_SEALS, _SEAL_SHRINK)
            entry = dict(pid=os.getpid(), file=file, token=token, offset=0)
            tensor = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
            yield tensor, {self.place(): entry | {"spec": Spec.of("buffer", tensor).row()}}
        finally:
            os.close(file)

    @contextmanager
    def share(self, weights: Sequence[Weight]) -> Iterator[list[Handle]]:
        specs = [Spec.of(*weight) for weight in weights]
        offsets, end = layout(specs)
        with self.buffer(end) as (buffer, handle):
            for spec, offset, (_, tensor) in zip(specs, offsets, weights, strict=True):
                spec.view(buffer, offset).copy_(tensor.detach())
            yield [
                {self.place(): self.pick(handle) | {"offset": offset, "spec": spec.row()}}
                for spec, offset in zip(specs, offsets, strict=True)
            ]

    def attach(self, entry: Any) -> torch.Tensor:
        pages = self._mapped.get(entry["token"]) or self._map(entry)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        return Spec.parse(*entry["spec"]).view(buffer, entry["offset"])

    def synchronize(self) -> None:
        pass

    def _map(self, entry: Any) -> mmap.mmap:
        path = f"/proc/{int(entry['pid'])}/fd/{int(entry['file'])}"
        try:
            # A request may name only a sender's buffer, and no other file of any process.
            if os.readlink(path) != f"/memfd:{_FILE_PREFIX}{entry['token']} (deleted)":
                raise FileNotFoundError("it is not the buffer that the handle names")
            with open(path, "r+b") as file:
                pages = self._mapped[entry["token"]] = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise WeightTransferError(
                "the trainer has gone, or runs as another user or in another PID namespace; "
                f"its shared memory cannot be opened: {error}"
            ) from None
        return pages


def memory_of(tensor: torch.Tensor) -> Memory:
    """Return the shareable memory of a tensor's device, or else the host's."""
    for transport in () if tensor.is_cpu else _vendors.transports("ipc"):
        kind: type[Memory] = pkgutil.resolve_name(transport.carrier)
        if kind.device_type == tensor.device.type:
            return kind()
    return SharedMemory()


def attach(handle: object, memories: Sequence[Memory]) -> torch.Tensor:
    """Return the tensor that an IPC handle refers to."""
    if not isinstance(handle, dict):
        raise WeightTransferError(f"an IPC handle is a mapping, not {type(handle).__name__}")
    for memory in memories:
        if (entry := memory.pick(handle)) is not None:
            try:
                return memory.attach(entry)
            except (TypeError, LookupError, ValueError) as error:
                raise WeightTransferError(f"the IPC handle is malformed: {error!r}") from error
    raise WeightTransferError(
        f"this worker is at {memories[0].place()}, but the IPC handle is for "
        f"{some(handle) or 'nowhere'}; the trainer must run on the same host"
    )


def _nameless_file(label: str) -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise WeightTransferError("shared memory needs Linux's memfd_create")
    if (file := int(create(label.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING))) < 0:
        raise WeightTransferError(f"shared memory cannot be had: {os.strerror(ctypes.get_errno())}")
    return file


@cache
def host() -> str:
    """Return the running kernel's boot id, on which the containers of one host agree."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


_SMALL = 1 << 16


class Buffers:
    """A pool of host memory. A buffer is reused once its last tensor is gone.

    vLLM keeps a layer's tensors until it has them all, so no single buffer can be reused. And
    malloc returns large blocks to the kernel, whose page faults then take longer than the copy.
    An accelerator's allocator does all this itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[mmap.mmap] = []

    def take(self, nbytes: int) -> torch.Tensor:
        if self._device.type != "cpu" or nbytes < _SMALL:
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        pages = min((p for p in self._free if len(p) >= nbytes), key=len, default=None)
        if pages is not None:
            self._free.remove(pages)
        else:
            del self._free[:1]  # too small, and so the pool grows only with what is in use
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        loan = memoryview(pages)[:nbytes]
        weakref.finalize(loan, self._free.append, pages)
        return torch.frombuffer(loan, dtype=torch.uint8)

    def rest(self) -> None:
        """Let the kernel reclaim the free buffers when it needs memory. Call it between updates."""
        with suppress(AttributeError, OSError):
            for pages in self._free:
                pages.madvise(mmap.MADV_FREE)
