"""The two ends of a collective transfer.

An update runs: the trainer says ``begin``; each worker answers with the tensors that it was told
to expect, or with an ``error``; then every broadcast follows a ``count`` of the tensors in it.
"""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch

from vllm_fl.weight_transfer.errors import Disconnected, WeightTransferError, describe, time_limit
from vllm_fl.weight_transfer.protocol import (
    CollectiveInitInfo,
    Spec,
    Weight,
    aligned,
    as_bytes,
    layout,
    require_first_rank,
)
from vllm_fl.weight_transfer.transport import broadcasts, control

_GRACE = 1.0
"""Seconds that a refusing worker waits for the trainer, to tell it the reason."""


class TrainerGroup:
    """The trainer's end, rank 0. It takes the place of vLLM's NCCL communicator."""

    rank = 0

    def __init__(
        self,
        listener: socket.socket,
        world_size: int,
        timeout: float,
        watch: control.Watch = control.unwatched,
    ) -> None:
        self.world_size = world_size
        self._watch = watch
        self._due: deque[Spec] = deque()
        self._announced: set[str] = set()
        self._wire: broadcasts.Broadcasts | None = None
        # vLLM's communicator keeps its store here, and TRL clears it before it drops the group.
        self.group = SimpleNamespace(store=None, socket=None)
        with listener:
            address = listener.getsockname()[0]
            self._links, backend = control.accept_workers(listener, world_size, timeout, watch)
        try:
            store, port = broadcasts.host_store(address, timeout)
            self._tell(store_port=port)
            self._wire = broadcasts.by_name(backend)(store, 0, world_size, timeout)
        except BaseException as error:
            self.destroy(describe(error))
            raise
        self.group.store = store
        self.device = self._wire.device

    def broadcast(self, tensor: torch.Tensor, src: int = 0, stream: Any = None) -> None:
        """Send the next tensor of the engine's update. It has left when this returns."""
        require_first_rank(src)
        self.send([("", tensor)])

    def send(self, weights: Iterable[Weight], buffer_size: int = 0) -> None:
        """Send the next tensors, packing neighbours that fit into ``buffer_size`` bytes."""
        if self._wire is None:
            raise Disconnected("this group is closed; initialise the weight transfer again")
        try:
            with self._releasing_workers(self._wire):
                self._send(self._wire, weights, buffer_size)
        except (Disconnected, KeyboardInterrupt) as error:
            reasons = [reason for link in self._links if (reason := link.parting_error())]
            self.destroy(describe(error))
            if reasons and isinstance(error, Disconnected):
                raise Disconnected(reasons[0]) from None
            raise

    def destroy(self, reason: str | None = None) -> None:
        for link in self._links:
            link.close(reason)
        if self._wire is not None:
            self._wire.close()
        self._links, self._wire = [], None
        self.group.store = None

    @contextmanager
    def _releasing_workers(self, wire: broadcasts.Broadcasts) -> Iterator[None]:
        """On a failure between two broadcasts, end the update and leave the group usable."""
        try:
            yield
        except Exception as error:
            if self._due and not isinstance(error, Disconnected):
                self._due.clear()
                self._tell(error=describe(error))
                wire.finish_all()
            raise

    def _send(self, wire: broadcasts.Broadcasts, weights: Iterable[Weight], size: int) -> None:
        # An iterator may reuse a tensor's memory for the next one.
        fleeting = not isinstance(weights, Sequence)
        buffer = torch.empty(0)
        room = count = used = 0
        for name, tensor in weights:
            spec = self._next(name, tensor)
            if not count:
                room, end = _pack(self._due, size, wire.packs_up_to)
                if room < 2:  # alone, it is copied only to let the iterator go on meanwhile
                    room, end = int(fleeting and 0 < spec.nbytes <= size), spec.nbytes
                buffer = wire.buffers.take(end if room else 0)
            if room:
                spec.view(buffer, aligned(used)).copy_(tensor.detach())
                count, used = count + 1, aligned(used) + spec.nbytes
                if count == room:
                    self._start(wire, buffer, count)
                    count = used = 0
            else:
                self._start(wire, as_bytes(tensor).to(wire.device), 1)
                if fleeting:
                    wire.finish_all()
            self._due.popleft()
        if count:
            self._start(wire, buffer[:used], count)
        wire.finish_all()
        wire.buffers.rest()

    def _start(self, wire: broadcasts.Broadcasts, buffer: torch.Tensor, count: int) -> None:
        self._tell(count=count)
        wire.start(buffer)
        while wire.full:
            wire.finish_oldest()

    def _next(self, name: str, tensor: torch.Tensor) -> Spec:
        if not self._due:
            self._begin()
        spec = self._due[0]
        # A trainer may announce other names than it sends, but announced ones must come in order.
        if name != spec.name and name in self._announced:
            raise WeightTransferError(f"{spec.name} was announced next, but {name} came")
        spec.check(tensor)
        return spec

    def _begin(self) -> None:
        self._tell(begin=True)
        wanted = "a request for these weights, as update_weights makes it do,"
        replies = [link.receive(wanted, self._watch) for link in self._links]
        problem = next((reply["error"] for reply in replies if "error" in reply), None)
        if problem is None and any(reply != replies[0] for reply in replies):
            problem = "its workers expect different tensors"
        if problem is not None:
            for link, reply in zip(self._links, replies, strict=True):
                if "error" not in reply:
                    link.send(error=problem)
            raise WeightTransferError(f"the engine refused the update: {problem}")
        self._due.extend(Spec.parse(*row) for row in replies[0]["expects"])
        self._announced = {spec.name for spec in self._due}

    def _tell(self, **message: Any) -> None:
        for link in self._links:
            link.send(**message)


class WorkerGroup:
    """One worker's end. ``index`` is its place among the engine's ``workers``."""

    def __init__(
        self, kind: type[broadcasts.Broadcasts], info: CollectiveInitInfo, index: int, workers: int
    ) -> None:
        address, size, timeout = info.master_address, info.world_size, time_limit(info.timeout)
        if info.rank_offset + workers > size:
            problem = (
                f"world_size is {size}, but rank_offset {info.rank_offset} and the engine's "
                f"{workers} worker(s) need at least {info.rank_offset + workers}"
            )
            with suppress(Disconnected):
                control.call(address, info.master_port, _GRACE).close(problem)
            raise WeightTransferError(problem)
        rank = info.rank_offset + index
        self._wire: broadcasts.Broadcasts | None = None
        self._link = control.call(address, info.master_port, timeout)
        with self._closing_on_failure():
            port = control.join_trainer(self._link, info, rank, kind.name)
            self._wire = kind(broadcasts.join_store(address, port, timeout), rank, size, timeout)

    @property
    def connected(self) -> bool:
        return self._wire is not None

    def receive(self, specs: list[Spec], load: Callable[[list[Weight]], object]) -> None:
        assert self._wire is not None
        with self._closing_on_failure():
            self._expect("the update")
            self._link.send(expects=[spec.row() for spec in specs])
            reason = self._receive(self._wire, specs, load)
            self._wire.buffers.rest()
        if reason is not None:
            raise WeightTransferError(f"the trainer gave up: {reason}")

    def refuse(self, reason: str) -> None:
        """Answer a trainer that has begun an update which this worker will not receive."""
        if self.connected and self._link.has_message(_GRACE):
            with suppress(WeightTransferError), self._closing_on_failure():
                self._expect("the update")
                self._link.send(error=reason)

    def close(self, reason: str | None = None) -> None:
        self._link.close(reason)
        if self._wire is not None:
            self._wire.close()
        self._wire = None

    def _receive(
        self, wire: broadcasts.Broadcasts, specs: list[Spec], load: Callable[[list[Weight]], object]
    ) -> str | None:
        """Receive and load an update. Returns the trainer's reason if it stops early."""
        started = 0
        batches: deque[list[Spec]] = deque()
        while batches or started < len(specs):
            if batches and (wire.full or started == len(specs) or not self._link.has_message()):
                load(_unpack(batches.popleft(), wire.finish_oldest()))
                continue
            message = self._link.receive(specs[started].name)
            if "error" in message:
                wire.finish_all()
                return str(message["error"])
            batches.append(specs[started : started + message["count"]])
            started += len(batches[-1])
            wire.start(wire.buffers.take(layout(batches[-1])[1]))
        return None

    def _expect(self, wanted: str) -> dict[str, Any]:
        message = self._link.receive(wanted)
        if "error" in message:
            raise Disconnected(f"the trainer gave up: {message['error']}")
        return message

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(describe(error))
            raise


def _pack(due: Iterable[Spec], size: int, largest: float) -> tuple[int, int]:
    """How many of the next tensors can share a buffer of at most ``size`` bytes, and its size."""
    count = end = 0
    for spec in due:
        if spec.nbytes > largest or aligned(end) + spec.nbytes > size:
            break
        count, end = count + 1, aligned(end) + spec.nbytes
    return count, end


def _unpack(specs: list[Spec], buffer: torch.Tensor) -> list[Weight]:
    offsets, _ = layout(specs)
    return [(spec.name, spec.view(buffer, at)) for spec, at in zip(specs, offsets, strict=True)]
