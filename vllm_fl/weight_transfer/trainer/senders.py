"""The senders with which a trainer updates an engine, on any vLLM release. They need only torch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import zip_longest
from typing import Any, TypeVar

import torch

from vllm_fl.weight_transfer.errors import (
    ProtocolMismatchError,
    WeightTransferError,
    describe,
    time_limit,
    within,
)
from vllm_fl.weight_transfer.protocol import (
    ALIGNMENT,
    Spec,
    Weight,
    columns,
    layout,
    require_number,
)
from vllm_fl.weight_transfer.trainer.clients import client_for
from vllm_fl.weight_transfer.transport import control, ipc
from vllm_fl.weight_transfer.transport.collective import TrainerGroup

DEFAULT_BUFFER_SIZE = 16 << 20

_Self = TypeVar("_Self", bound="Sender")


class Sender:
    """The base class of the senders. As a context manager, it closes the connection."""

    def __init__(self, packed: bool, buffer_size: int, timeout: float | None) -> None:
        require_number("buffer_size", buffer_size, ALIGNMENT)
        self._buffer_size = buffer_size if packed else 0
        self._timeout = time_limit(timeout)
        self._init_info: dict[str, Any] = {"packed": packed}
        if timeout is not None:
            self._init_info["timeout"] = self._timeout

    def send(self, weights: Mapping[str, torch.Tensor] | Iterable[Weight]) -> None:
        """Update the engine with tensors under their checkpoint names. Repeat it if it fails."""
        pairs = list(weights.items() if isinstance(weights, Mapping) else weights)
        self._stream([Spec.of(name, tensor) for name, tensor in pairs], pairs)

    def stream(self, specs: Sequence[Spec], weights: Iterable[Weight]) -> None:
        """The same for tensors that come one at a time, in the order of ``specs``."""
        self._stream(specs, _as_announced(specs, weights))

    def close(self) -> None:
        pass

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _stream(self, specs: Sequence[Spec], weights: Iterable[Weight]) -> None:
        raise NotImplementedError


class CollectiveSender(Sender):
    """Broadcasts to an engine whose backend is ``nccl``, ``hccl`` or ``gloo``.

    ``engine`` is a server's URL, a ``vllm.LLM`` or one of vLLM's weight sync clients.
    ``world_size`` counts the trainer and every worker, and ``master_address`` is the trainer's.
    """

    def __init__(
        self,
        engine: Any,
        *,
        world_size: int = 2,
        master_address: str = "127.0.0.1",
        master_port: int = 0,
        packed: bool = True,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        timeout: float | None = None,
    ) -> None:
        super().__init__(packed, buffer_size, timeout)
        require_number("world_size", world_size, 2)
        # No HTTP timeout: one request spans the whole update, so this class enforces the limit.
        self._client = client_for(engine, timeout=None)
        self._world_size = world_size
        self._address = master_address, master_port
        self._request: Future[None] = Future()
        self._group: TrainerGroup | None = None
        self._connect()

    def close(self) -> None:
        if self._group is not None:
            self._group.destroy()
        self._group = None

    def _connect(self) -> TrainerGroup:
        listener = control.listen(*self._address)
        info = self._init_info | {
            "master_address": self._address[0],
            "master_port": listener.getsockname()[1],
            "rank_offset": 1,
            "world_size": self._world_size,
        }

        def form_group() -> None:
            self._group = TrainerGroup(listener, self._world_size, self._timeout, self._failure)

        self._call(lambda: self._client.init_weight_transfer_engine(info), form_group)
        assert self._group is not None
        return self._group

    def _stream(self, specs: Sequence[Spec], weights: Iterable[Weight]) -> None:
        group = self._group or self._connect()
        info = columns(specs) | _manifest(specs)
        self._call(self._client.start_weight_update)
        self._call(
            lambda: self._client.update_weights(info),
            lambda: group.send(weights, self._buffer_size),
        )
        self._call(self._client.finish_weight_update)

    def _call(
        self, request: Callable[[], None], meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Send a request to the engine, and run ``meanwhile``, without which it cannot answer."""
        self._request = answer = _in_background(request)
        try:
            meanwhile()
        except BaseException as error:
            if self._group is not None:
                self._group.destroy(describe(error))
            self._group = None
            # vLLM's own worker retries for minutes, so after a mismatch we await no answer.
            if isinstance(error, Exception) and not isinstance(error, ProtocolMismatchError):
                wait([answer], self._timeout)
            raise
        if not wait([answer], self._timeout).done or answer.exception():
            self.close()
            raise self._failure() or WeightTransferError(
                f"the engine did not answer {within(self._timeout)}"
            )

    def _failure(self) -> BaseException | None:
        return self._request.exception() if self._request.done() else None


class IPCSender(Sender):
    """Shares memory with an engine on this host whose backend is ``ipc`` or ``npu_ipc``.

    ``engine`` is a server's URL, a ``vllm.LLM`` or one of vLLM's weight sync clients.
    """

    def __init__(
        self,
        engine: Any,
        *,
        packed: bool = True,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        timeout: float | None = None,
    ) -> None:
        super().__init__(packed, buffer_size, timeout)
        self._client = client_for(engine, self._timeout)
        self._client.init_weight_transfer_engine(self._init_info)

    def _stream(self, specs: Sequence[Spec], weights: Iterable[Weight]) -> None:
        opening = [_manifest(specs)]

        def deliver(info: dict[str, Any]) -> None:
            self._client.update_weights(info | (opening.pop() if opening else {}))

        self._client.start_weight_update()
        ipc.send(weights, deliver, min(self._buffer_size, layout(specs)[1] + ALIGNMENT))
        self._client.finish_weight_update()


def _manifest(specs: Sequence[Spec]) -> dict[str, Any]:
    if not specs:
        raise WeightTransferError("there are no weights to send")
    return {"manifest": [spec.row() for spec in specs]}


def _as_announced(specs: Sequence[Spec], weights: Iterable[Weight]) -> Iterator[Weight]:
    for spec, weight in zip_longest(specs, weights):
        if spec is None or weight is None or spec.name != weight[0]:
            wanted, found = (item[0] if item else "the end" for item in (spec, weight))
            raise WeightTransferError(f"{wanted} was announced next, but {found} came")
        spec.check(weight[1])
        yield weight


def _in_background(function: Callable[[], None]) -> Future[None]:
    """Run a function in a daemon thread, which unlike an executor's lets a trainer exit."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future
