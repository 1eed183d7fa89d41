"""Detects that a ``collective_rpc`` call has changed the model, and resets the prefix cache.

``reload_weights``, ``apply_model`` and worker extensions all come that way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from vllm_fl.compat import engine
from vllm_fl.support import releases, request_errors

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu_worker import Worker


def collective_rpc(
    original: Callable[..., Any], core: EngineCore, method: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hook for ``EngineCore.collective_rpc``: resets the caches if a worker's model has changed."""
    if not hasattr(core, "scheduler"):  # the engine is still starting
        return original(core, method, *args, **kwargs)
    has_changed = True  # a call that raises may have got half way
    try:
        replies = original(core, partial(_watched, method), *args, **kwargs)
        has_changed = any(changed for _, changed in replies)
        return [value for value, _ in replies]
    finally:
        if has_changed:
            _drop_caches(core)


def _drop_caches(core: EngineCore) -> None:
    if releases.is_v1_pipeline(core.vllm_config) and core.batch_queue:
        # Fail the requests: if they were recomputed, batches in flight would repeat a token.
        reason = "the model changed while this request was in the pipeline"
        for output in request_errors.fail_all(core.scheduler, reason, "weights_changed").items():
            core.output_queue.put_nowait(output)
    engine.drop_caches(core)


def _watched(method: Any, worker: Worker, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """Run the call in a worker. Returns its result, and whether the model may have changed."""
    from vllm.v1.serial_utils import run_method

    sleeper = getattr(worker, "fl_sleeper", None)
    if sleeper is None or sleeper.state.weights_sleep:  # nothing can write to them
        return run_method(worker, method, args, kwargs), False
    model = worker.model_runner.get_model()
    with ExitStack() as writable:
        writable.enter_context(worker.fl_device.writing_weights(model))
        before = structure(model), _watch_writes(model)
        try:
            value = run_method(worker, method, args, kwargs)
        finally:
            after = structure(worker.model_runner.get_model()), _unwritten(model)
            if sleeper.state.weights_sleep:
                sleeper.close_on_waking(writable.pop_all())
    return value, before != after and not sleeper.state.weights_sleep


def structure(model: Module) -> list[object]:
    """Return a comparable snapshot of a model's layers, ``forward`` functions and hooks."""
    return [
        (id(layer), type(layer).forward, *map(vars(layer).get, _CODE), *hooks(layer))
        for layer in model.modules()
    ]


_CODE = ("forward", "_forward_method", "quant_method")


def hooks(layer: Module) -> list[object]:
    """Return a layer's forward hooks and pre-hooks."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def _watch_writes(model: Module) -> list[int | None]:
    """Mark each storage as copy-on-write, to detect writes: any write clears the mark.

    The lazy clone is dropped at once, so that write copies nothing. A tensor's version counter
    would not do: vLLM's loaders write through ``.data``, which has a counter of its own.
    """
    storages: list[int | None] = []
    for tensor in _tensors(model):
        try:
            tensor._lazy_clone()
            storages.append(tensor.untyped_storage()._cdata)
        except RuntimeError:  # memory that torch did not allocate
            storages.append(-1)
    return storages


def _unwritten(model: Module) -> list[int | None]:
    """Return the storages that are still copy-on-write, and clear that mark."""
    tensors = list(_tensors(model))
    is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    marked = [x.untyped_storage()._cdata if is_marked(x) else None for x in tensors]
    for tensor in tensors:
        tensor.untyped_storage().data_ptr()
    return marked


def _tensors(model: Module) -> Iterator[Tensor]:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.numel() and not tensor.is_meta:
            yield tensor.data
