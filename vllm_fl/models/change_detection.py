"""Detects that a ``collective_rpc`` call has changed the model, and resets the prefix cache.

``reload_weights``, ``apply_model`` and worker extensions all come that way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_fl.compat import engine
from vllm_fl.ops.tensors import storage_id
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
        before = structure(model)
        writes = (_Marks if _writes_clear_marks(worker.device) else _Writes)(model)
        try:
            with writes:
                value = run_method(worker, method, args, kwargs)
        finally:
            if sleeper.state.weights_sleep:
                sleeper.close_on_waking(writable.pop_all())
        has_changed = writes.happened or structure(worker.model_runner.get_model()) != before
    return value, has_changed and not sleeper.state.weights_sleep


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


class _Marks:
    """Detects writes to a model by marking each storage as copy-on-write, which a write clears.

    The lazy clone is dropped at once, so that write copies nothing. A tensor's version counter
    would not do: vLLM's loaders write through ``.data``, which has a counter of its own.
    """

    def __init__(self, model: Module) -> None:
        self._model, self.happened = model, False

    def __enter__(self) -> None:
        self._before = list(map(_mark, _tensors(self._model)))

    def __exit__(self, *error: object) -> None:
        tensors = list(_tensors(self._model))
        self.happened = self._before != [storage_id(x) if _is_marked(x) else None for x in tensors]
        for tensor in tensors:
            tensor.untyped_storage().data_ptr()  # which clears the mark


class _Writes(TorchDispatchMode):
    """Detects writes to a model by watching each operator, where they leave the marks."""

    def __init__(self, model: Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._has_written = model, False
        # Held, so that no new storage takes the place of an old one.
        self._storages = {
            storage_id(x): StorageWeakRef(x.untyped_storage()) for x in _tensors(model)
        }

    @property
    def happened(self) -> bool:
        return self._has_written or self._storages.keys() != set(
            map(storage_id, _tensors(self._model))
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | (kwargs or {})
        targets = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        for target in filter(torch.is_tensor, tree_leaves(targets)):
            self._has_written |= storage_id(target) in self._storages
        return func(*args, **(kwargs or {}))


@cache
def _writes_clear_marks(device: torch.device) -> bool:
    """Whether a device's operators tell torch of their writes. torch_npu's do not."""
    _mark(tensor := torch.empty(1, device=device))
    was_marked = _is_marked(tensor)
    return was_marked and not _is_marked(tensor.copy_(torch.ones(1, device="cpu")))


def _mark(tensor: Tensor) -> int:
    try:
        tensor._lazy_clone()
    except RuntimeError:  # memory that torch did not allocate
        return -1
    return storage_id(tensor)


def _is_marked(tensor: Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def _tensors(model: Module) -> Iterator[Tensor]:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.numel() and not tensor.is_meta:
            yield tensor.data
