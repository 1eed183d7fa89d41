"""Hooks in vLLM's front end, which fail ``/health`` after an update has broken off.

Only the engine core knows, and it answers nothing during a transfer or a long step. Its last word
then stands, so it is also asked before and after each call of an update.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from patchkit import get_logger
from vllm_fl.weight_transfer.engine.core import BREAKAGE, CALLS, is_configured
from vllm_fl.weight_transfer.errors import WeightTransferError

_PATIENCE = 0.25
"""Seconds for which a health check waits for a busy engine core."""


class _LastWord:
    def __init__(self) -> None:
        self.breakage: str | None = None
        self._question: asyncio.Task[None] | None = None

    async def refresh(self, llm: Any) -> None:
        if self._question is None or self._question.done():
            self._question = asyncio.create_task(self.ask(llm))
        await asyncio.wait([self._question], timeout=_PATIENCE)

    async def ask(self, llm: Any) -> None:
        with suppress(Exception):  # the core has died, which vLLM's own check reports
            breakage = (await llm.engine_core.collective_rpc_async(BREAKAGE))[0]
            if breakage and not self.breakage:
                get_logger("vllm_fl").error(f"/health fails: {breakage}")
            self.breakage = breakage


_last_words: WeakKeyDictionary[Any, _LastWord] = WeakKeyDictionary()


async def check_health(original: Callable[[Any], Awaitable[None]], llm: Any) -> None:
    word = _last_word(llm)
    if word is not None:
        await word.refresh(llm)
    await original(llm)
    if word is not None and word.breakage:
        from vllm.v1.engine.exceptions import EngineDeadError

        # The one error that the route turns into 503. Raising it here stops nothing.
        raise EngineDeadError() from WeightTransferError(word.breakage)


async def collective_rpc(
    original: Callable[..., Awaitable[Any]], llm: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if method not in CALLS or (word := _last_word(llm)) is None:
        return await original(llm, method, *args, **kwargs)
    await word.ask(llm)
    try:
        return await original(llm, method, *args, **kwargs)
    finally:
        await word.refresh(llm)


def _last_word(llm: Any) -> _LastWord | None:
    return _last_words.setdefault(llm, _LastWord()) if is_configured(llm) else None
