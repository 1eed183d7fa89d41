"""The engine core's side of sleep mode: it keeps requests off workers that are not ready.

It asks the workers for their state, since trainers also put them to sleep through
``collective_rpc``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm_fl.sleep.worker import ASLEEP, WEIGHTS_ASLEEP, SleepError, State
from vllm_fl.support.request_errors import Failure, Obstacle

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu_worker import Worker


@dataclass
class _Watch:
    """The engine core's cache of its workers' state."""

    state: State | None = None
    """The state that the workers last reported; ``None`` after a call that may have changed it."""

    caches_dropped: int = 0
    is_ready: bool = False


_watches: WeakKeyDictionary[Any, _Watch] = WeakKeyDictionary()


def sleep(
    original: Callable[..., Any], core: EngineCore, level: int = 1, *args: Any, **more: Any
) -> Any:
    """Hook for ``EngineCore.sleep``: raises if a worker objects, before the scheduler is paused."""
    if level and (objections := list(filter(None, _ask(core, methodcaller("objection"))))):
        raise SleepError(objections[0])
    return invalidating(original, core, level, *args, **more)


def invalidating(original: Callable[..., Any], core: EngineCore, *args: Any, **kwargs: Any) -> Any:
    """Run a call that may change the workers' state, and forget the cached one."""
    try:
        return original(core, *args, **kwargs)
    finally:
        if watch := _watch(core):
            watch.state, watch.is_ready = None, False


def collective_rpc(
    original: Callable[..., Any], core: EngineCore, method: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run an ``EngineCore.collective_rpc`` call. If it fails on sleeping weights, say so."""
    if not (watch := _watch(core)) or not _state(core, watch).weights_sleep:
        return invalidating(original, core, method, *args, **kwargs)
    replies = invalidating(original, core, partial(_answering, method), *args, **kwargs)
    if error := next((error for error, _ in replies if error), None):
        raise SleepError(error if WEIGHTS_ASLEEP in error else f"{error}; {WEIGHTS_ASLEEP}")
    return [value for _, value in replies]


def is_enabled(core: EngineCore) -> bool:
    """Whether the engine was started with ``--enable-sleep-mode``."""
    return bool(core.vllm_config.model_config.enable_sleep_mode)


def rejection(core: EngineCore) -> Failure | None:
    """Return why a new request fails at once. vLLM would leave it waiting for ever."""
    watch = _watch(core)
    return Failure(ASLEEP, "engine_asleep") if watch and _state(core, watch).sleeps else None


def obstacle(core: EngineCore) -> Obstacle | None:
    """Return what keeps running requests from a step: they wait in a sleep, or lack weights."""
    watch = _watch(core)
    if watch is None or (watch.is_ready and not core.model_executor.is_sleeping):
        return None
    if _state(core, watch).sleeps:
        return "wait"
    if (dropped := _state(core, watch).caches_dropped) != watch.caches_dropped:
        # Older releases leave the reset to the caller, and do not reset running requests.
        core.reset_prefix_cache(reset_running_requests=True)
        watch.caches_dropped = dropped
    if refusals := list(filter(None, _ask(core, methodcaller("refusal")))):
        return Failure(refusals[0], "weights_discarded")
    watch.is_ready = True
    return None


def _watch(core: EngineCore) -> _Watch | None:
    if not is_enabled(core):
        return None
    return _watches.get(core) or _watches.setdefault(core, _Watch())


def _state(core: EngineCore, watch: _Watch) -> State:
    # vLLM may carry a sleep out after the call, once the last request has ended.
    if watch.state is None or (core.model_executor.is_sleeping and not watch.state.sleeps):
        watch.state = State(*map(max, zip(*_ask(core, attrgetter("state")), strict=True)))
    return watch.state


def _ask(core: EngineCore, question: Callable[[Any], Any]) -> list[Any]:
    return list(core.model_executor.collective_rpc(_put, args=(question,)))


def _put(worker: Worker, question: Callable[[Any], Any]) -> Any:
    return question(worker.fl_sleeper)


def _answering(method: Any, worker: Worker, /, *args: Any, **kwargs: Any) -> tuple[str | None, Any]:
    """Run a call in a worker, and return ``(error, value)``.

    vLLM stops reading replies at the first worker that raises, and takes the rest for the next
    call's.
    """
    from vllm.v1.serial_utils import run_method

    try:
        return None, run_method(worker, method, args, kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}".removeprefix(f"{SleepError.__name__}: "), None
