"""The two ends of a same-host transfer.

A packed update is one stream of bytes, cut into chunks that take turns in a single buffer. Each
chunk lists the tensors that start in it, and the first one brings the buffer's handle.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import torch

from vllm_fl.weight_transfer.errors import WeightTransferError
from vllm_fl.weight_transfer.protocol import (
    ALIGNMENT,
    IPCUpdateInfo,
    Spec,
    Weight,
    aligned,
    as_bytes,
    columns,
    require_number,
)
from vllm_fl.weight_transfer.transport.memory import Buffers, Memory, attach, memory_of

Deliver = Callable[[dict[str, Any]], object]
"""Hands one update to the engine, and returns when the engine has read it."""


def send(weights: Iterable[Weight], deliver: Deliver, buffer_size: int = 0) -> None:
    """Share everything at once, or through a buffer of ``buffer_size`` bytes."""
    rest = iter(weights)
    if (first := next(rest, None)) is None:
        raise WeightTransferError("there are no weights to send")
    memory = memory_of(first[1])
    if buffer_size:
        _send_packed(chain([first], rest), deliver, memory, aligned(buffer_size - ALIGNMENT + 1))
        return
    everything = [first, *rest]
    with memory.share(everything) as handles:
        memory.synchronize()
        deliver(columns([Spec.of(*weight) for weight in everything]) | {"ipc_handles": handles})


def _send_packed(weights: Iterable[Weight], deliver: Deliver, memory: Memory, size: int) -> None:
    with memory.buffer(size) as (buffer, handle):
        opening: dict[str, Any] = {"ipc_handles": handle, "chunk_capacity": size}
        started: list[Spec] = []
        used = 0

        def flush(last: bool) -> None:
            nonlocal opening, started, used
            memory.synchronize()
            deliver(columns(started) | opening | {"last": last})
            opening, started, used = {"ipc_handles": {}}, [], 0

        for name, tensor in weights:
            data, used = as_bytes(tensor), aligned(used)
            if used == size:
                flush(last=False)
            started.append(Spec.of(name, tensor))
            while len(data) > size - used:
                buffer[used:].copy_(data[: size - used])
                data = data[size - used :]
                flush(last=False)
            buffer[used : used + len(data)].copy_(data)
            used += len(data)
        flush(last=True)


class Reader:
    """A worker's end. It keeps the shared buffer, and any half-received tensor, between chunks."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self._memories = memories
        self._stream: _Stream | None = None
        self._copies: dict[torch.device, Buffers] = {}

    @property
    def inside_stream(self) -> bool:
        return self._stream is not None

    def receive(self, info: IPCUpdateInfo, load: Callable[[list[Weight]], object]) -> None:
        if not isinstance(info.ipc_handles, dict):
            load(self._shared(info))
        else:
            for weight in self._chunk(info) if info.tensor_sizes is None else self._whole(info):
                load([weight])
        self._memories[0].synchronize()  # the trainer overwrites the buffer next

    def reset(self) -> None:
        self._stream = None
        for copies in self._copies.values():
            copies.rest()

    def _shared(self, info: IPCUpdateInfo) -> list[Weight]:
        tensors = [attach(handle, self._memories) for handle in info.ipc_handles or ()]
        for spec, tensor in zip(info.specs, tensors, strict=True):
            spec.check(tensor)
        return list(zip(info.names, tensors, strict=True))

    def _whole(self, info: IPCUpdateInfo) -> Iterator[Weight]:
        """Unpack the format of vLLM 0.22 to 0.34: whole tensors, end to end."""
        sizes = [spec.nbytes for spec in info.specs]
        if sizes != list(info.tensor_sizes or ()):
            raise WeightTransferError("tensor_sizes disagree with the shapes and dtypes")
        buffer = self._buffer(info, sum(sizes))
        for spec, end in zip(info.specs, accumulate(sizes), strict=True):
            yield spec.name, spec.view(buffer[end - spec.nbytes : end].clone())

    def _chunk(self, info: IPCUpdateInfo) -> Iterator[Weight]:
        if info.chunk_capacity is not None:
            require_number("chunk_capacity", info.chunk_capacity, ALIGNMENT)
            buffer = self._buffer(info, 0)
            copies = self._copies.setdefault(buffer.device, Buffers(buffer.device))
            self._stream = _Stream(buffer, info.chunk_capacity, copies)
        if self._stream is None:
            raise WeightTransferError("a packed update must start with its chunk_capacity")
        yield from self._stream.read(info.specs)
        if info.last:
            if self._stream.due:
                raise WeightTransferError(f"the last chunk ends inside {self._stream.due[0].name}")
            self.reset()

    def _buffer(self, info: IPCUpdateInfo, least: int) -> torch.Tensor:
        buffer = as_bytes(attach(info.ipc_handles, self._memories))
        if len(buffer) < least:
            raise WeightTransferError(f"the update needs {least} bytes of a {len(buffer)} buffer")
        return buffer


class _Stream:
    def __init__(self, buffer: torch.Tensor, capacity: int, copies: Buffers) -> None:
        self.due: deque[Spec] = deque()
        self._buffer = buffer
        self._capacity = capacity
        self._copies = copies
        self._tensor = buffer[:0]
        self._filled = 0

    def read(self, started: Iterable[Spec]) -> Iterator[Weight]:
        """Yield copies of the finished tensors.

        vLLM keeps a layer's tensors until it has them all.
        """
        self.due.extend(started)
        offset = 0
        while self.due and (offset < self._capacity or not self.due[0].nbytes):
            spec = self.due[0]
            count = min(spec.nbytes - self._filled, self._capacity - offset)
            if count and offset + count > len(self._buffer):
                raise WeightTransferError(f"{spec.name} lies beyond the shared buffer")
            if not self._filled:
                self._tensor = self._copies.take(spec.nbytes)
            self._tensor[self._filled : self._filled + count] = self._buffer[offset:][:count]
            self._filled, offset = self._filled + count, aligned(offset + count)
            if self._filled == spec.nbytes:
                self.due.popleft()
                whole, self._tensor, self._filled = self._tensor, self._buffer[:0], 0
                yield spec.name, spec.view(whole)
