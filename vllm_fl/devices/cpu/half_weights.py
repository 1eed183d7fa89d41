"""Keeps a float32 model's large weights in the checkpoint's bfloat16 or float16.

Both convert to float32 exactly, so our matmul kernels give float32's answers from half the memory.
Any other code could round in that dtype. So these weights are ``HalfWeight`` tensors, which convert
themselves to float32 before the model computes with them, and before a write would be rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from vllm_fl.devices.cpu import host, linear

_WEIGHTS = ("weight", "w13_weight", "w2_weight")
_METADATA = {
    *("__get__", "__set__", "__hash__", "__len__", "dim", "element_size", "get_device", "numel"),
    *("is_contiguous", "is_floating_point", "ndimension", "nelement", "requires_grad_", "size"),
    *("storage_offset", "stride", "untyped_storage"),
}
_VIEWS_AND_GATHERS = {
    *("__getitem__", "chunk", "detach", "embedding", "narrow", "select", "split", "t"),
    *("transpose", "unsqueeze", "view"),
}
"""Functions that give a view of a tensor or some of its values, and compute nothing."""

_IN_PLACE = {
    f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}

_is_running: ContextVar[bool] = ContextVar("is_running", default=False)
_aliases = WeakIdKeyDictionary()
"""For each storage, the ``HalfWeight`` tensors on it."""
_unwritten = WeakIdKeyDictionary()
"""The float32 storages that the checkpoint has yet to fill."""


def initialize_model(original: Callable[..., Module], /, *args: Any, **kwargs: Any) -> Module:
    """Hook for ``initialize_model``: lets each large weight take the dtype of its first write."""
    model = original(*args, **kwargs)
    config = kwargs["vllm_config"]
    if config.model_config.dtype is torch.float32:
        _widen_norms(model)
    # torch.compile cannot trace a weight that changes its dtype, and Ray's older executor calls the
    # model runner outside `running_model`.
    if (
        config.compilation_config.mode
        or config.parallel_config.use_ray
        or not linear.weight_dtypes()
    ):
        return model
    for layer in model.modules():
        for weight in map(layer._parameters.get, _WEIGHTS):
            if hasattr(layer, "quant_method") and weight is not None and _qualifies(weight):
                _unwritten[weight.untyped_storage()] = True
                _mark(weight)
    return model


def _widen_norms(model: Module) -> None:
    """Some models build a norm in the dtype of ``config.json``, which would round an update."""
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False) if "Norm" in type(layer).__name__ else ():
            if parameter.dtype in (torch.float16, torch.bfloat16):
                parameter.data = parameter.data.float()


def _qualifies(weight: Tensor) -> bool:
    if isinstance(weight, HalfWeight) or weight.dtype is not torch.float32 or not weight.is_cpu:
        return False
    storage = weight.untyped_storage()
    # A view that the model has already taken would be left behind on the old storage.
    is_alone = torch._C._storage_Use_Count(storage._cdata) == 2
    return is_alone and weight.dim() > 1 and weight.itemsize < weight.nbytes == storage.nbytes()


@contextmanager
def running_model() -> Iterator[None]:
    """Make every ``HalfWeight`` act as float32, for a block that loads or runs the model."""
    token = _is_running.set(True)
    try:
        yield
    finally:
        _is_running.reset(token)


def as_float32(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hook for the steps of vLLM's direct reload: runs them inside ``running_model``."""
    with running_model():
        return original(*args, **kwargs)


class HalfWeight(Tensor):
    """A float32 model's weight that is stored in half precision, or a view of one.

    It is widened for good, with all its views, before a write that it could not hold exactly.
    Inside ``running_model`` its ``dtype`` is float32, and computing with it widens it too. Outside,
    as in a worker extension, it reads like any tensor of its dtype.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        is_running = _is_running.get()
        if is_running and func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.float32
        with torch._C.DisableTorchFunctionSubclass():
            operands = _half_weights((args, kwargs))
            if name not in _METADATA:
                for target in _half_weights(_written(name, args, kwargs)):
                    _prepare_write(target, name, args)
            is_read_only = name in _VIEWS_AND_GATHERS and torch.dtype not in map(
                type, (*args, *kwargs.values())
            )
            if is_running and not (is_read_only or name in _METADATA or _is_store(name, args)):
                for operand in operands:
                    _convert(operand, torch.float32)
            result = func(*args, **kwargs)
            is_view = _mark_views(result, operands)
            is_copy = is_read_only and not is_view and (is_running or name == "embedding")
            return result.float() if is_copy else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.data.__reduce_ex__(protocol)


def _half_weights(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, HalfWeight)]


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the arguments that a torch function writes to."""
    is_in_place = name in _IN_PLACE or name == "__setitem__"
    is_in_place |= name.endswith("_") and not name.endswith("__")
    return (args[:1] or kwargs) if is_in_place else kwargs.get("out")


def _is_store(name: str, args: Any) -> bool:
    """Whether the call puts given values into a ``HalfWeight``."""
    has_values = name == "zero_" or (name in ("copy_", "__setitem__", "fill_") and len(args) > 1)
    return has_values and isinstance(args[0], HalfWeight)


def _prepare_write(target: Tensor, name: str, args: Any) -> None:
    """Give a weight a dtype that holds the result of this write exactly."""
    if target.untyped_storage().nbytes() == target.itemsize:
        return None  # sleep mode's placeholder, on which the write raises
    is_first = _unwritten.pop(target.untyped_storage(), False)
    if not _is_store(name, args):
        return _convert(target, torch.float32)
    source = torch.as_tensor(0 if name == "zero_" else args[-1 if name == "__setitem__" else 1])
    if is_first:
        dtype = source.dtype if source.dtype in linear.weight_dtypes() else torch.float32
        _convert(target, dtype, keep_values=False)
    elif source.dtype != target.dtype and (source.to(target.dtype).float() != source).any():
        _convert(target, torch.float32)


def _convert(weight: Tensor, dtype: torch.dtype, keep_values: bool = True) -> None:
    """Move a weight and its views to a storage of another dtype. In float32 they become plain."""
    old = weight.untyped_storage()
    known = {**_aliases.pop(old, {}), id(weight): weight}.values()
    aliases = [each for each in known if each.untyped_storage() is old]
    # A tensor that was made in inference mode could not be written outside it.
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        if weight.dtype != dtype:
            values = torch.empty(old.nbytes() // weight.itemsize, dtype=dtype, device=weight.device)
            host.use_huge_pages(values.data_ptr(), values.nbytes)
            if keep_values:
                values.copy_(weight.data.as_strided(values.shape, (1,), 0))
            else:
                values.zero_()
            for each in aliases:
                each.data = values.as_strided(each.shape, each.stride(), each.storage_offset())
    for each in aliases:
        if dtype is not torch.float32:
            _mark(each)
        elif isinstance(each, HalfWeight):
            each.__class__ = type(each).__bases__[-1]


def _mark_views(result: Any, operands: list[Tensor]) -> bool:
    """Mark the results that are views of a ``HalfWeight`` operand. Returns whether any is one."""
    is_view = False
    for tensor in filter(torch.is_tensor, tree_leaves(result)):
        for operand in operands:
            if tensor.untyped_storage() is operand.untyped_storage():
                is_view = True
                if tensor.dtype is operand.dtype and isinstance(operand, HalfWeight):
                    _mark(operand)  # `.data` may have been assigned another storage
                    _mark(tensor)
    return is_view


def _mark(tensor: Tensor) -> None:
    _aliases.setdefault(tensor.untyped_storage(), WeakValueDictionary())[id(tensor)] = tensor
    if not isinstance(tensor, HalfWeight):
        tensor.__class__ = _subclass(type(tensor))


@cache
def _subclass(kind: type[Tensor]) -> type[Tensor]:
    """Return the ``HalfWeight`` class for a class of parameters, which keeps vLLM's loaders."""
    return HalfWeight if kind is Tensor else type(kind.__name__, (HalfWeight, kind), {})
