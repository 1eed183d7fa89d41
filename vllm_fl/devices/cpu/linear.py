"""The CPU's float32 matmul. A measured plan picks our GEMM kernels, oneDNN or torch by token count.

All of them read the parameter itself. So no memory goes to a packed copy, and a weight update
cannot leave one stale.
"""

from __future__ import annotations

import platform
from bisect import bisect_left
from collections.abc import Callable, Container
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.cpu import jit
from vllm_fl.ops import Spec
from vllm_fl.ops.backends import reference
from vllm_fl.ops.kernel import GemmKernel, GemmKernels
from vllm_fl.ops.tuning import TOKENS

_SMALL_WEIGHT = 2**16
# The oneDNN of torch 2.11 corrupts the heap when a signal interrupts this matmul.
_HAS_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and torch.__version__ >= (2, 14)  # type: ignore[operator]
)
_HAS_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"

_plans: dict[tuple[int, ...], list[GemmKernel]] = {}
"""For each weight shape, the kernel for each token count in ``TOKENS``."""


def limits(spec: Spec) -> str | None:
    """Return why the ``linear`` kernel does not take a weight, or ``None``."""
    if spec["rows"] * spec["columns"] < _SMALL_WEIGHT:
        return "gains nothing on so small a weight"
    lack = jit.lack()
    return None if _HAS_ONEDNN else lack


def _gemm_kernels(spec: Spec, names: Container[str] | None = None) -> dict[str, GemmKernel]:
    """Return those kernels of ``names`` that can run here. Ours compile on first use."""
    rows, columns = spec["rows"], spec["columns"]
    builders: dict[str, Callable[[], GemmKernel | None]] = {
        "gemv_8": lambda: jit.load("gemv", rows, 8),
        "gemv": lambda: jit.load("gemv", rows),
        "gemm_small": lambda: jit.load("gemm_small", rows, columns),
        "gemm_tiled": lambda: jit.load("gemm_tiled", rows, 6),
        # Its sums need more registers than AVX2 has.
        "gemm_tiled_12": lambda: None if _HAS_AVX2_ONLY else jit.load("gemm_tiled", rows, 12),
        "oneDNN": lambda: _onednn if _HAS_ONEDNN else None,
        "torch": lambda: F.linear,
    }
    found = {name: build() for name, build in builders.items() if names is None or name in names}
    return {name: gemm for name, gemm in found.items() if gemm}


def _follow(spec: Spec, plan: tuple[str, ...]) -> None:
    known = _gemm_kernels(spec, plan)
    _plans[spec["rows"], spec["columns"]] = [known[name] for name in plan]


GEMM_KERNELS = GemmKernels(_gemm_kernels, _follow)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` by the kernel that is planned for this weight shape and token count."""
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
        gemm = plan[bisect_left(TOKENS, count // shape[1], hi=len(TOKENS) - 1)]
        return gemm(x.contiguous(), weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _guess(rows: int, columns: int) -> list[GemmKernel]:
    """Return a plan for a shape that was not measured: an expert's, or any with the trials off."""
    spec = Spec.of("linear", torch.float32, rows=rows, columns=columns)
    few = ["gemv", "gemm_tiled", "oneDNN", "torch"]
    known = _gemm_kernels(spec, ["torch"] if rows * columns < _SMALL_WEIGHT else few)
    orders = [few[0 if n <= 4 else 1 if n <= 64 or _HAS_AVX2_ONLY else 2 :] for n in TOKENS]
    plan: list[GemmKernel] = [
        next(known[name] for name in order if name in known) for order in orders
    ]
    _plans[rows, columns] = plan
    return plan


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A grouped matmul by our float32 GEMM kernels, which suit an expert's few tokens."""
    return reference.grouped_linear(rows, weights.data, ends, linear)


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """MoE experts by that grouped matmul."""
    gate = partial(reference.activate, activation=activation)
    return reference.grouped_experts(x, w13, w2, weights, ids, gate, grouped_linear)


def expert_limits(spec: Spec) -> str | None:
    """Return why the ``fused_experts`` kernel does not take these experts, or ``None``."""
    return limits(Spec.of("linear", spec.dtype, rows=spec["size"], columns=spec["inner"]))
