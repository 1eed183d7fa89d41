"""The front end's side of weight transfer: ``/health``, and a relay among data-parallel engines."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from patchkit import get_logger
from vllm_fl.weight_transfer.engine import core
from vllm_fl.weight_transfer.engine.core import BREAKAGE, CALLS, is_configured
from vllm_fl.weight_transfer.errors import WeightTransferError, time_limit, within

_TIMEOUT = 0.25
"""Seconds for which a health check waits for a busy engine core."""


class CachedHealth:
    """The engine core's last known health, for ``/health`` while the core is too busy to answer."""

    def __init__(self) -> None:
        self.breakage: str | None = None
        self._question: asyncio.Task[None] | None = None

    async def refresh(self, llm: Any) -> None:
        if self._question is None or self._question.done():
            self._question = asyncio.create_task(self.ask(llm))
        await asyncio.wait([self._question], timeout=_TIMEOUT)

    async def ask(self, llm: Any) -> None:
        with suppress(Exception):  # the core has died, which vLLM's own check reports
            breakage = (await llm.engine_core.collective_rpc_async(BREAKAGE))[0]
            if breakage and not self.breakage:
                get_logger("vllm_fl").error(f"/health fails: {breakage}")
            self.breakage = breakage


_health: WeakKeyDictionary[Any, CachedHealth] = WeakKeyDictionary()


async def check_health(original: Callable[[Any], Awaitable[None]], llm: Any) -> None:
    """Hook for ``AsyncLLM.check_health``: fails after an update has broken off."""
    health = _cached_health(llm)
    if health is not None:
        await health.refresh(llm)
    await original(llm)
    if health is not None and health.breakage:
        from vllm.v1.engine.exceptions import EngineDeadError

        # The one error that the route turns into 503. Raising it here stops nothing.
        raise EngineDeadError() from WeightTransferError(health.breakage)


async def collective_rpc(
    original: Callable[..., Awaitable[Any]], llm: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hook for ``AsyncLLM.collective_rpc``: refreshes the cached health around each update call."""
    if method not in CALLS or (health := _cached_health(llm)) is None:
        return await original(llm, method, *args, **kwargs)
    await health.ask(llm)
    try:
        return await original(llm, method, *args, **kwargs)
    finally:
        await health.refresh(llm)


def _cached_health(llm: Any) -> CachedHealth | None:
    return _health.setdefault(llm, CachedHealth()) if is_configured(llm) else None


_PAUSE = 0.005

_locks: WeakKeyDictionary[Any, asyncio.Lock] = WeakKeyDictionary()


async def relay_collective_rpc(
    original: Callable[..., Awaitable[Any]],
    client: Any,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Hook for ``collective_rpc_async``: updates all data-parallel engines in lockstep.

    After each step it sends every engine the results of all, so that they decide alike. It keeps no
    state, since the next call may reach another API server.
    """
    if len(client.core_engines) > 1 and core.is_configured(client):
        if method == core.BREAKAGE:
            return [next(filter(None, await _ask_all(client, method)), None)]
        if method in core.CALLS and all(await _ask_all(client, core.IS_OURS)):
            # A caller that hangs up must not leave the engines between two steps.
            await asyncio.shield(_relay(client, method, args, kwargs or {}))
            return [None] * client.vllm_config.parallel_config.world_size
    return await original(client, method, timeout, args, kwargs)


async def _relay(client: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    call = uuid.uuid4().hex
    ask = partial(_ask_all, client, core.RELAYED, call)

    async def halt() -> None:
        while not all(await ask("halt", len(client.core_engines))):
            await asyncio.sleep(_PAUSE)

    async with _locks.setdefault(client, asyncio.Lock()):
        try:
            try:
                await asyncio.wait_for(halt(), time_limit())
            except asyncio.TimeoutError:
                cause = f"the data-parallel engines did not all halt {within(time_limit())}"
                raise WeightTransferError(cause) from None
            results = await ask("begin", method, args, kwargs)
            while any(results):
                if len({result and result[0] for result in results}) > 1:
                    raise WeightTransferError(core.CROSSED)
                results = await ask("resume", results)
        finally:
            await ask("end")


async def _ask_all(client: Any, method: str, *args: Any) -> list[Any]:
    """Call every engine.

    vLLM's own call returns only the first answer, and stops at the first error.
    """
    call = partial(client._call_utility_async, "collective_rpc", method, None, args, None)
    calls = (call(engine=engine) for engine in client.core_engines)
    replies = await asyncio.gather(*calls, return_exceptions=True)
    answers = []
    for reply in replies:
        if isinstance(reply, BaseException):
            raise reply
        answers.append(reply[0])
    return answers
