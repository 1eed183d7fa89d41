"""The engine core's side of weight transfer. It alone sees every worker and the prefix cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, proxy

from vllm_fl.compat import weight_transfer as compat
from vllm_fl.compat.engine import drop_caches
from vllm_fl.support.request_errors import Failure, Obstacle
from vllm_fl.weight_transfer.engine import dp_barrier
from vllm_fl.weight_transfer.engine.coordinator import Coordinator, StepResult, Steps
from vllm_fl.weight_transfer.engine.worker import Reply, guarded
from vllm_fl.weight_transfer.errors import WeightTransferError

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu_worker import Worker

CALLS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)
BREAKAGE = "fl_weight_transfer_breakage"
IS_OURS = "fl_weight_transfer_is_ours"
RELAYED = "fl_weight_transfer_relayed"
"""These three are the front end's own ``collective_rpc`` calls."""

CROSSED = "two calls of a weight update have crossed; make one at a time, and repeat the update"


_coordinators: WeakKeyDictionary[Any, Coordinator] = WeakKeyDictionary()
_under_way: WeakKeyDictionary[Any, tuple[str, Steps[None]]] = WeakKeyDictionary()


def collective_rpc(
    original: Callable[..., Any],
    core: EngineCore,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Run an ``EngineCore.collective_rpc`` call. Weight update calls go to the coordinator."""
    result: object
    if method == BREAKAGE:
        result = _coordinators[core].breakage() if core in _coordinators else None
    elif method == IS_OURS:
        result = _coordinator(core) is not None
    elif (coordinator := _coordinator(core)) is None:
        return original(core, method, timeout, args, kwargs)
    elif method == "has_incomplete_weight_update":
        result = coordinator.half_updated
    elif method in CALLS:
        _alone(core, getattr(coordinator, method)(*args, **(kwargs or {})))
        result = None
    elif method == RELAYED:
        return [_relayed(core, coordinator, *args)]
    else:
        replies = original(core, partial(guarded, method), timeout, args, kwargs)
        return _unless_refused(coordinator, replies)
    return [result] * core.vllm_config.parallel_config.world_size


def obstacle(core: EngineCore) -> Obstacle | None:
    """Return what keeps requests off a half-updated model: they wait for the rest, or else fail."""
    coordinator = _coordinators.get(core)
    if not (coordinator and coordinator.half_updated):
        return None
    reason = coordinator.refusal()
    return Failure(reason, "weights_incomplete") if reason else "wait"


def is_configured(engine: Any) -> bool:
    """Whether an engine has weight transfer on.

    It does not fail on a release without the setting.
    """
    return getattr(getattr(engine, "vllm_config", None), "weight_transfer_config", None) is not None


def _coordinator(core: EngineCore) -> Coordinator | None:
    if core not in _coordinators and is_configured(core):
        workers = partial(_in_workers, proxy(core))
        if all(core.model_executor.collective_rpc(_has_our_engine)):
            reset = partial(drop_caches, proxy(core))
            _coordinators[core] = Coordinator(workers, reset, compat.updates_are_framed())
    return _coordinators.get(core)


def _has_our_engine(worker: Worker) -> bool:
    return hasattr(worker, "has_fl_weight_transfer") and bool(worker.has_fl_weight_transfer())


def _unless_refused(coordinator: Coordinator, replies: list[Reply]) -> list[Any]:
    if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
        coordinator.record_damage({name for reply in replies for name in reply.changed}, refusal)
        raise WeightTransferError(refusal)
    # Each pipeline stage has parameters of its own.
    coordinator.record_repair({name for reply in replies for name in reply.changed})
    return [reply.value for reply in replies]


def _in_workers(core: EngineCore, name: str, *args: Any) -> Any:
    return core.model_executor.collective_rpc("fl_weight_transfer_step", args=(name, *args))


def _alone(core: EngineCore, steps: Steps[None]) -> None:
    _require_all(core, reached=1)
    result = next(steps, None)
    while result is not None:
        result = _advance(steps, [result])


def _relayed(core: EngineCore, coordinator: Coordinator, call: str, stage: str, *args: Any) -> Any:
    """Run one stage of a call that the front end relays among data-parallel engines."""
    if stage == "halt":
        _require_all(core, *args)
        return dp_barrier.halt(core, coordinator, call)
    if stage == "end":
        return dp_barrier.release(core, call)
    if stage == "begin":
        method, arguments, keywords = args
        _under_way[core] = call, getattr(coordinator, method)(*arguments, **keywords)
        return next(_under_way[core][1], None)
    latest, steps = _under_way[core]
    if latest != call:
        raise WeightTransferError(CROSSED)
    return _advance(steps, *args)


def _advance(steps: Steps[None], results: list[StepResult]) -> StepResult | None:
    try:
        return steps.send(results)
    except StopIteration:
        return None


def _require_all(core: EngineCore, reached: int) -> None:
    if reached < (count := core.vllm_config.parallel_config.data_parallel_size):
        raise WeightTransferError(
            f"this call reaches {reached} of the {count} data-parallel engines, which share "
            "their experts; start them all from one `vllm serve` or AsyncLLM"
        )
