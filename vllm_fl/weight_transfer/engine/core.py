"""Hooks in vLLM's engine core, which alone sees every worker, the requests and the prefix cache."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, proxy

from patchkit import get_logger
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.weight_transfer.engine import bypass
from vllm_fl.weight_transfer.engine.coordinator import Coordinator
from vllm_fl.weight_transfer.errors import WeightTransferError

CALLS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)
BREAKAGE = "fl_weight_transfer_breakage"
"""The front end's question, which reaches no worker."""

_PAUSE = 0.005

_coordinators: WeakKeyDictionary[Any, Coordinator] = WeakKeyDictionary()


def collective_rpc(
    original: Callable[..., Any],
    core: Any,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Hand the calls of a weight update to the coordinator, where the workers' engine is ours."""
    result: object
    if method == BREAKAGE:
        result = _coordinators[core].breakage() if core in _coordinators else None
    elif (coordinator := _coordinator(core)) is None:
        return original(core, method, timeout, args, kwargs)
    elif method == "has_incomplete_weight_update":
        result = coordinator.half_updated
    elif method in CALLS:
        result = getattr(coordinator, method)(*args, **(kwargs or {}))
    else:
        replies = original(core, partial(bypass.guarded, method), timeout, args, kwargs)
        return _unless_refused(coordinator, replies)
    return [result] * core.vllm_config.parallel_config.world_size


def step(original: Callable[..., Any], core: Any) -> Any:
    """Keep requests off a half-updated model: they wait while the update goes on, or else fail."""
    coordinator = _coordinators.get(core)
    if not (coordinator and coordinator.half_updated and core.scheduler.has_unfinished_requests()):
        return original(core)
    if reason := coordinator.refusal():
        return _fail_requests(core.scheduler, reason), False
    time.sleep(_PAUSE)
    return {}, False


def is_configured(engine: Any) -> bool:
    """Every engine asks this, so it must not fail on a release that has moved the setting."""
    return getattr(getattr(engine, "vllm_config", None), "weight_transfer_config", None) is not None


def _coordinator(core: Any) -> Coordinator | None:
    if core not in _coordinators and is_configured(core):
        everywhere = partial(_everywhere, proxy(core))
        if all(core.model_executor.collective_rpc(_has_our_engine)):
            drop_caches = partial(_drop_caches, proxy(core))
            _coordinators[core] = Coordinator(everywhere, drop_caches, compat.updates_are_framed())
    return _coordinators.get(core)


def _has_our_engine(worker: Any) -> bool:
    return hasattr(worker, "has_fl_weight_transfer") and bool(worker.has_fl_weight_transfer())


def _unless_refused(coordinator: Coordinator, replies: list[bypass.Reply]) -> list[Any]:
    if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
        coordinator.record_damage({name for reply in replies for name in reply.changed}, refusal)
        raise WeightTransferError(refusal)
    coordinator.record_repair(set.intersection(*(reply.changed for reply in replies)))
    return [reply.value for reply in replies]


def _everywhere(core: Any, name: str, *args: Any) -> list[Any]:
    replies = core.model_executor.collective_rpc("fl_weight_transfer_step", args=(name, *args))
    if errors := [error for error, _ in replies if error is not None]:
        raise WeightTransferError("; ".join(dict.fromkeys(errors)))
    return [value for _, value in replies]


def _drop_caches(core: Any) -> None:
    """Running requests keep their tokens, and compute their keys and values again."""
    core.reset_prefix_cache(reset_running_requests=True)
    core.reset_encoder_cache()


def _fail_requests(scheduler: Any, reason: str) -> dict[int, Any]:
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.request import RequestStatus

    requests = [request for request in scheduler.requests.values() if not request.is_finished()]
    get_logger("vllm_fl").error(f"{len(requests)} request(s) failed: {reason}")
    scheduler.finish_requests([r.request_id for r in requests], RequestStatus.FINISHED_ERROR)
    by_client = defaultdict(list)
    for request in requests:
        by_client[request.client_index].append(request.request_id)
    return {
        client: EngineCoreOutputs(
            outputs=[compat.failed_output(request, reason) for request in ids],
            finished_requests=set(ids),
        )
        for client, ids in by_client.items()
    }
