"""A dry run of a weight update: what loading some tensors would do, without their data.

Only a model's ``load_weights`` knows which names it takes and how it fuses and shards them. So that
runs, on a copy of the model whose parameters are on the meta device.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_fl._errors import some
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.ops.tensors import last_element, storage_id
from vllm_fl.weight_transfer.errors import WeightTransferError, describe
from vllm_fl.weight_transfer.protocol import Spec, Weight

_INTERCHANGEABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass
class Effect:
    """What a dry run has read and written."""

    written: Counter[str] = field(default_factory=Counter)
    """The number of elements written, by parameter."""

    read: set[str] = field(default_factory=set)
    """The weights that this worker takes a part of."""

    read_to_end: set[str] = field(default_factory=set)
    """The weights whose last element this worker reads. None reads that of an oversized tensor."""


class DryRun:
    """Dry-runs updates on a meta copy of a model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._stand_in = _stand_in(model, {})
        self._parameters = dict(self._stand_in.named_parameters())
        # A trainer sends the same lists over and over.
        self.load = lru_cache(maxsize=1024)(self._load)

    def copy(self, specs: Sequence[Spec]) -> Effect:
        """Dry-run weights that are already in the layout of this worker's parameters."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for spec in specs:
            if spec.name not in parameters:
                raise WeightTransferError(f"the model has no parameter {spec.name}")
            wanted = Spec.of(spec.name, parameters[spec.name])
            if spec.shape != wanted.shape or not _convertible(spec.dtype, wanted.dtype):
                raise WeightTransferError(f"{spec.name} is {wanted.form}, not {spec.form}")
        names = {spec.name for spec in specs}
        return Effect(Counter({name: parameters[name].numel() for name in names}), names, names)

    def gap(self, written: Counter[str]) -> str | None:
        """Return what an update lacks, or ``None``.

        vLLM rebuilds each layer that an update touches from that update alone, so it must fill
        them.
        """
        touched = {name.rpartition(".")[0] for name in written}
        short = [
            name
            for name, parameter in self._parameters.items()
            if name.rpartition(".")[0] in touched
            and (name in written or name.endswith((".weight", "_weight", ".bias")))
            and written[name] < parameter.numel()
        ]
        if short:
            return (
                f"the update does not fill {some(short)}: a tensor is too small, or one that "
                "vLLM keeps in the same layer is missing, as with q_proj but no k_proj"
            )
        required = compat.required_parameters(self._model) & self._parameters.keys()
        if missing := {n for n in required - written.keys() if self._parameters[n].numel()}:
            return (
                f"the update leaves out {some(missing)}; this vLLM takes a part of the model "
                "only with VLLM_RELOAD_MODE=layerwise"
            )
        return None

    def _load(self, specs: tuple[Spec, ...]) -> Effect:
        recorder = _Recorder(self._parameters, specs)
        try:
            with torch.no_grad(), recorder:
                self._stand_in.load_weights(recorder.weights())
        except Exception as error:
            # Most loaders fail on the weight that they took last; one that reads ahead does not.
            suspect = recorder.current
            if len(specs) > 1 and suspect is not None:
                self._load((suspect,))
            what = f"{specs[0].name} as {specs[0].form}" if len(specs) == 1 else "these weights"
            raise WeightTransferError(f"the model does not take {what}: {_why(error)}") from None
        return recorder.effect


class _Recorder(TorchDispatchMode):
    def __init__(self, parameters: dict[str, Any], specs: Sequence[Spec]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.effect = Effect()
        self.current: Spec | None = None
        self._sent = [(s, torch.empty(s.shape, dtype=s.dtype, device="meta")) for s in specs]
        self._sources = {storage_id(tensor): (s.name, tensor.numel()) for s, tensor in self._sent}
        self._targets = {storage_id(tensor): name for name, tensor in parameters.items()}

    def weights(self) -> Iterator[Weight]:
        for self.current, tensor in self._sent:  # noqa: B020
            yield self.current.name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, torch.Tensor) and value.numel():
                    self._note_read(value)
        if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
            return func(*args, **(kwargs or {}))
        # No write is carried out, in case a loader holds on to a tensor of the real model.
        target = args[0]
        if func is torch.ops.aten.copy_.default:
            _check_copy(target, args[1])
        if isinstance(target, torch.Tensor) and (name := self._targets.get(storage_id(target))):
            self.effect.written[name] += target.numel()
        return (kwargs or {}).get("out", target)

    def _note_read(self, view: torch.Tensor) -> None:
        if source := self._sources.get(storage_id(view)):
            name, size = source
            self.effect.read.add(name)
            if last_element(view) >= size - 1:
                self.effect.read_to_end.add(name)


def _stand_in(module: Any, known: dict[int, Any]) -> Any:
    if module is None or id(module) in known:
        return known.get(id(module))
    meta = known[id(module)] = object.__new__(type(module))
    state = vars(meta)
    state.update({key: _unshared(value) for key, value in vars(module).items()})
    state.pop("load_weights", None)  # vLLM's tracker, which is bound to the real model
    state["_modules"] = {name: _stand_in(child, known) for name, child in module._modules.items()}
    state["_parameters"].update(compat.parameters_as_built(module, meta))
    return meta


def _unshared(value: object) -> object:
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _convertible(source: torch.dtype, target: torch.dtype) -> bool:
    return source == target or {source, target} <= _INTERCHANGEABLE


def _check_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Check a copy's dtype and shape. ``copy_`` itself would convert and broadcast."""
    if not _convertible(source.dtype, target.dtype):
        raise WeightTransferError(f"the parameter's dtype is {target.dtype}")
    if [n for n in source.shape if n != 1] != [n for n in target.shape if n != 1]:
        raise WeightTransferError(f"a part of shape {list(target.shape)} is wanted")


def _why(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no parameter {error}"
    if isinstance(error, AssertionError) and not str(error):
        return "the shape is wrong"
    return describe(error)[:300]
