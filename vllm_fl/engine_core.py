"""The hooks on vLLM's ``EngineCore`` that sleep mode, weight transfer and LoRA share.

They keep a request from reaching a model that cannot serve it, since an error in a worker's step
would end the engine.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm_fl import _selection
from vllm_fl.compat import engine
from vllm_fl.sleep import core as sleep_mode
from vllm_fl.support import request_errors
from vllm_fl.support.request_errors import Failure
from vllm_fl.weight_transfer.engine import core as weight_transfer

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu_worker import Worker

_PAUSE = 0.005
_rejected: WeakKeyDictionary[Any, list[tuple[Request, Failure]]] = WeakKeyDictionary()
"""For an engine core in the client's process: the requests that its next steps report as failed."""
_good_adapters: WeakKeyDictionary[Any, set[tuple[int, str]]] = WeakKeyDictionary()


def collective_rpc(
    original: Callable[..., Any], core: EngineCore, *args: Any, **kwargs: Any
) -> Any:
    """Hook for ``EngineCore.collective_rpc``: follows sleeps, and coordinates weight updates."""
    watched = partial(sleep_mode.collective_rpc, original)
    if not _has_our_weight_transfer(core):
        return watched(core, *args, **kwargs)
    return weight_transfer.collective_rpc(watched, core, *args, **kwargs)


def add_request(
    original: Callable[..., Any], core: EngineCore, request: Request, *args: Any, **kwargs: Any
) -> Any:
    """Hook for ``EngineCore.add_request``: fails a request in a sleep, or with a bad adapter."""
    is_new = request.request_id not in core.scheduler.requests
    failure = is_new and (sleep_mode.rejection(core) or _check_adapter(core, request.lora_request))
    if not failure:
        return original(core, request, *args, **kwargs)
    if hasattr(core, "output_queue"):  # a paused core in its own process takes no step
        for output in request_errors.outputs([request], *failure).items():
            core.output_queue.put_nowait(output)
    else:
        _rejected.setdefault(core, []).append((request, failure))
    return None


def step(original: Callable[..., Any], core: EngineCore) -> Any:
    """Hook for ``EngineCore.step``: holds or fails the requests while the model cannot run."""
    if rejected := _rejected.get(core):
        request, failure = rejected.pop(0)
        return request_errors.outputs([request], *failure), False
    if not (sleep_mode.is_enabled(core) or _has_our_weight_transfer(core)):
        return original(core)
    engine.keep_stages_empty(core)
    if not core.scheduler.has_unfinished_requests():
        return original(core)
    obstacle = weight_transfer.obstacle(core) or sleep_mode.obstacle(core)
    if obstacle is None:
        return original(core)
    if isinstance(obstacle, Failure):
        return request_errors.fail_all(core.scheduler, *obstacle), False
    time.sleep(_PAUSE)
    return {}, False


def _has_our_weight_transfer(core: EngineCore) -> bool:
    return weight_transfer.is_configured(core) and not _selection.current().cuda_compatible


def _check_adapter(core: EngineCore, adapter: LoRARequest | None) -> Failure | None:
    """Have the workers read an adapter that is new to this engine, and return why one cannot."""
    if adapter is None:
        return None
    good, key = _good_adapters.setdefault(core, set()), (adapter.lora_int_id, adapter.lora_path)
    if key not in good:
        for error in filter(
            None, core.model_executor.collective_rpc(_try_adapter, args=(adapter,))
        ):
            reason = f"the LoRA adapter {adapter.lora_name!r} cannot be loaded: {error}"
            return Failure(reason, "lora_not_loaded")
        good.add(key)
    return None


def _try_adapter(worker: Worker, adapter: LoRARequest) -> str | None:
    """Read an adapter and drop it. Adding it could evict one that a running batch uses."""
    manager = worker.model_runner.lora_manager
    try:
        if adapter.lora_int_id not in manager.list_adapters():
            manager._load_adapter(adapter)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
