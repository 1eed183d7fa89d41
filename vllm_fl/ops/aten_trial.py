"""Tries one of FlagGems' functions against the operators of torch's that it would replace."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_fl.ops.backends import flagos
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import TOLERANCE

OP = "override"
"""The ``op`` of such a trial's ``Spec``. Its ``name`` is the FlagGems function's."""


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Return how a FlagGems function differs from the ATen operators it replaces, or ``None``."""
    for key, function, *_ in flagos.gems().FULL_CONFIG_BY_FUNC[spec["name"]]:
        name, _, overload = key.partition(".")
        operator = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if operator is None or torch.Tag.nondeterministic_seeded in operator.tags:
            return f"cannot be compared with torch's {key}"
        tried = False
        twice = (sample_calls(operator._schema, spec.dtype, device) for _ in range(2))
        for torchs, theirs in zip(*twice, strict=True):
            try:
                expected = _outcome(operator(**torchs), torchs)
            except (RuntimeError, IndexError, TypeError):  # no valid call, so not one to match
                continue
            with _replaced(key, function, device):
                results = operator(**theirs)
            if difference := _difference(expected, _outcome(results, theirs)):
                return f"{difference}, as {key} on {expected[-1].dtype}"
            tried = True
        if not tried:
            return f"cannot be compared with torch's {key}"
    return None


@contextmanager
def _replaced(key: str, function: Callable[..., Any], device: torch.device) -> Iterator[None]:
    """Register the function in torch's dispatcher, which has its own way of passing arguments."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            library.impl(key, function, torch._C._dispatch_key_for_device(device.type))
        yield
    finally:
        library._destroy()


def _outcome(results: Any, arguments: dict[str, Any]) -> list[Tensor]:
    """Return the results and the arguments, since a function must mutate only what torch does."""
    returned = list(results) if isinstance(results, tuple | list) else [results]
    given = [value for value in arguments.values() if isinstance(value, Tensor)]
    return [torch.as_tensor(value).cpu() for value in (*returned, *reversed(given))]


def _difference(expected: list[Tensor], found: list[Tensor]) -> str | None:
    for ours, theirs in zip(expected, found, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"gave {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}"
        share = TOLERANCE.get(ours.dtype, 0)
        ours, theirs = ours.double(), theirs.double()
        typical = float(ours.nan_to_num(0, 0, 0).abs().median())
        if not torch.allclose(theirs, ours, share, share * typical, equal_nan=True):
            return "disagrees with torch"
    return None


_ROWS, _WIDTH = 19, 96
_PLAIN = {
    "dim": -1,
    "k": 5,
    "size": [_ROWS, _WIDTH],
    "normalized_shape": [_WIDTH],
    "eps": 1e-5,
    "stable": True,
    "half_to_float": False,
    "rounding_mode": "floor",
}
_SCALARS = ("other", "value", "fill_value", "exponent", "min", "end")


def sample_calls(schema: Any, dtype: torch.dtype, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yield seeded sample arguments for an ATen schema. torch may reject some of them."""
    names = {argument.name for argument in schema.arguments}
    kinds = [(dtype, False), (torch.float32, True)]
    if "mat2" not in names:  # no accelerator multiplies integer matrices
        kinds.append((torch.int64, False))
    for kind, strided in kinds:
        tensors = _Tensors(kind, device, strided, schema.name.removeprefix("aten::"))
        try:
            arguments = dict(_arguments(schema, tensors))
        except KeyError:
            return
        yield arguments
        if kind == dtype and not strided and isinstance(arguments.get("other"), Tensor):
            for other in (3.0, torch.tensor(3.0, device="cpu")):  # torch takes both on any device
                yield dict(_arguments(schema, tensors)) | {"other": other}


def _arguments(schema: Any, tensors: _Tensors) -> Iterator[tuple[str, Any]]:
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        if name == "device":
            yield name, tensors.device
        elif "Tensor" in kind:
            yield name, [tensors.of(name), tensors.of(name)] if "List" in kind else tensors.of(name)
        elif name in _SCALARS:
            yield name, 2
        elif name in _PLAIN:
            yield name, [-1] if name == "dim" and "List" in kind else _PLAIN[name]
        elif not argument.has_default_value():
            if "Optional" not in kind:
                raise KeyError(name)
            yield name, None


class _Tensors:
    def __init__(self, dtype: torch.dtype, device: torch.device, strided: bool, op: str) -> None:
        self.device = device
        self._dtype, self._strided, self._op = dtype, strided, op
        self._generator = torch.Generator("cpu").manual_seed(0)

    def of(self, name: str) -> Tensor:
        if name in ("mask", "condition"):
            return self._place(self._ranks(_ROWS, _WIDTH) % 3 == 0)
        if name in ("index", "indices"):
            columns = self._ranks(_ROWS, _ROWS)[:, :7]
            return self._place(columns[0] if self._op == "index_select" else columns)
        ranks = self._ranks(*self._shape(name))
        # All different within a row, even in bfloat16, so that a sort has one right answer.
        values = (2 * ranks - _WIDTH + 1) / (32 if self._dtype.is_floating_point else 1)
        return self._place(values.to(self._dtype))

    def _shape(self, name: str) -> tuple[int, ...]:
        if name == "value":
            return ()
        if name in ("weight", "bias") and self._op != "embedding":
            return (_WIDTH,)
        batch = (3,) if self._op == "bmm" else ()
        return (*batch, _WIDTH if name == "mat2" else _ROWS, _WIDTH)

    def _ranks(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device="cpu").argsort()

    def _place(self, tensor: Tensor) -> Tensor:
        if not self._strided or tensor.dim() < 2:
            return tensor.contiguous().to(self.device)
        return torch.cat((tensor, tensor), dim=-1).to(self.device)[..., : tensor.shape[-1]]
