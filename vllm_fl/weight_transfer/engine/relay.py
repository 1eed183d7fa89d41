"""A hook in vLLM's front end, which takes data-parallel engines through an update together.

Each engine has a coordinator. After each step the front end tells all of them what all have found,
so they reach the same verdicts. It keeps no state, since the next call may reach another front end.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm_fl.weight_transfer.engine import core
from vllm_fl.weight_transfer.errors import WeightTransferError, time_limit, within

_PAUSE = 0.005

_turns: WeakKeyDictionary[Any, asyncio.Lock] = WeakKeyDictionary()


async def collective_rpc(
    original: Callable[..., Awaitable[Any]],
    client: Any,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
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

    async with _turns.setdefault(client, asyncio.Lock()):
        try:
            try:
                await asyncio.wait_for(halt(), time_limit())
            except asyncio.TimeoutError:
                cause = f"the data-parallel engines did not all halt {within(time_limit())}"
                raise WeightTransferError(cause) from None
            words = await ask("begin", method, args, kwargs)
            while any(words):
                if len({word and word[0] for word in words}) > 1:
                    raise WeightTransferError(core.CROSSED)
                words = await ask("resume", words)
        finally:
            await ask("end")


async def _ask_all(client: Any, method: str, *args: Any) -> list[Any]:
    """vLLM's own call gives only the first engine's answer, and returns at the first error."""
    call = partial(client._call_utility_async, "collective_rpc", method, None, args, None)
    calls = (call(engine=engine) for engine in client.core_engines)
    replies = await asyncio.gather(*calls, return_exceptions=True)
    answers = []
    for reply in replies:
        if isinstance(reply, BaseException):
            raise reply
        answers.append(reply[0])
    return answers
