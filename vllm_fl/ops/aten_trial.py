"""Tries one of FlagGems' functions against the operators of torch's that it would replace."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_fl.ops import aten_samples
from vllm_fl.ops.backends import flagos
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import TOLERANCE

OP = "override"
"""The ``op`` of such a trial's ``Spec``, whose ``name`` is the function's."""


def disagreement(spec: Spec, device: torch.device) -> str | None:
    for key, function, *_ in flagos.gems().FULL_CONFIG_BY_FUNC[spec["name"]]:
        name, _, overload = key.partition(".")
        operator = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if operator is None or torch.Tag.nondeterministic_seeded in operator.tags:
            return f"cannot be compared with torch's {key}"
        tried = False
        twice = (aten_samples.calls(operator._schema, spec.dtype, device) for _ in range(2))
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
    """Through the dispatcher, which has its own way of passing numbers and defaults."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            library.impl(key, function, torch._C._dispatch_key_for_device(device.type))
        yield
    finally:
        library._destroy()


def _outcome(results: Any, arguments: dict[str, Any]) -> list[Tensor]:
    """The results, then the arguments: a function must change those that torch does, no more."""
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
