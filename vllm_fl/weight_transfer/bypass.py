"""Keeps the other calls of ``collective_rpc`` from updating the model behind the coordinator.

SkyRL's worker extension opens vLLM's reload in one call, and has our engine receive in the next.
Nothing would check those weights, hold requests meanwhile, or drop the prefix cache.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from vllm_fl.compat import weight_transfer as compat
from vllm_fl.weight_transfer.errors import WeightTransferError, describe

REMEDY = (
    "vllm-fl takes weights only through vLLM's own update_weights call or route, where it checks "
    "them and holds requests; send them there, and not through a worker extension"
)


class Reply(NamedTuple):
    value: Any
    refusal: str | None
    changed: set[str]
    """The parameters that a refused call has written."""


def guarded(method: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Reply:
    """Run a call in a worker. A refusal is returned, so that the core reads every reply."""
    from vllm.v1.serial_utils import run_method

    worker.weight_transfer_engine.barred = True
    model = worker.model_runner.get_model()
    was_reloading = compat.is_reloading(model)
    value = failure = None
    try:
        value = run_method(worker, method, args, kwargs)
    except Exception as error:
        failure = error
    if compat.is_reloading(model) and not was_reloading:
        name = getattr(method, "__name__", method)
        cause = describe(failure) if failure else f"{name} left the model inside a reload; {REMEDY}"
        return Reply(None, cause, compat.abort_reload(model, worker.vllm_config, worker.device))
    if failure is not None and not isinstance(failure, WeightTransferError):
        raise failure
    return Reply(value, str(failure) if failure else None, set())
