"""The float32 products: ours, oneDNN's and torch's. The dispatcher measures which to take when.

All of them read the parameter itself. So no memory goes to a packed copy, and a weight update
cannot leave one stale.
"""

from __future__ import annotations

import platform
from bisect import bisect_left
from collections.abc import Callable, Container

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.cpu import compiled
from vllm_fl.ops import Spec
from vllm_fl.ops.kernel import Way, Ways
from vllm_fl.ops.tuning import TOKENS

_SMALL_WEIGHT = 2**16
# The oneDNN of torch 2.11 corrupts the heap when a signal interrupts this product.
_HAS_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and torch.__version__ >= (2, 14)  # type: ignore[operator]
)
_HAS_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"

_plans: dict[tuple[int, ...], list[Way]] = {}
"""By a weight's shape: the way for each of ``TOKENS``."""


def limits(spec: Spec) -> str | None:
    if spec["rows"] * spec["columns"] < _SMALL_WEIGHT:
        return "gains nothing on so small a weight"
    lack = compiled.lack()
    return None if _HAS_ONEDNN else lack


def _ways(spec: Spec, names: Container[str] | None = None) -> dict[str, Way]:
    """Those of ``names`` that can run here. Each of ours is compiled when it is first asked for."""
    rows, columns = spec["rows"], spec["columns"]
    builders: dict[str, Callable[[], Way | None]] = {
        "single": lambda: compiled.load("narrow", rows, 8),
        "narrow": lambda: compiled.load("narrow", rows),
        "square": lambda: compiled.load("square", rows, columns),
        "wide": lambda: compiled.load("wide", rows, 6),
        # Its sums need more registers than AVX2 has.
        "tall": lambda: None if _HAS_AVX2_ONLY else compiled.load("wide", rows, 12),
        "oneDNN": lambda: _onednn if _HAS_ONEDNN else None,
        "torch": lambda: F.linear,
    }
    found = {name: build() for name, build in builders.items() if names is None or name in names}
    return {name: way for name, way in found.items() if way}


def _follow(spec: Spec, plan: tuple[str, ...]) -> None:
    known = _ways(spec, plan)
    _plans[spec["rows"], spec["columns"]] = [known[name] for name in plan]


WAYS = Ways(_ways, _follow)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # vLLM's parameters would run Python for each attribute that is read.
    with torch._C.DisableTorchFunctionSubclass():
        shape, count = weight.shape, x.numel()
        if not (
            count
            and x.dtype is weight.dtype is torch.float32
            and x.is_cpu
            and weight.is_cpu
            and len(shape) == 2
            and shape[1] == x.shape[-1]
            and weight.is_contiguous()
        ):
            return F.linear(x, weight, bias)
        plan = _plans.get(shape) or _guess(*shape)
        way = plan[bisect_left(TOKENS, count // shape[1], hi=len(TOKENS) - 1)]
        return way(x.contiguous(), weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _guess(rows: int, columns: int) -> list[Way]:
    """For a shape that was not measured: an expert's, or any with ``VLLM_FL_TRIAL`` off."""
    spec = Spec.of("linear", torch.float32, rows=rows, columns=columns)
    few = ["narrow", "wide", "oneDNN", "torch"]
    known = _ways(spec, ["torch"] if rows * columns < _SMALL_WEIGHT else few)
    orders = [few[0 if n <= 4 else 1 if n <= 64 or _HAS_AVX2_ONLY else 2 :] for n in TOKENS]
    plan: list[Way] = [next(known[name] for name in order if name in known) for order in orders]
    _plans[rows, columns] = plan
    return plan
