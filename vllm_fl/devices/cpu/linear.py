"""The CPU's float32 matmuls, on weights in float32, bfloat16 or float16.

They read the parameter itself. So no memory goes to a packed copy, and a weight update cannot leave
one stale.
"""

from __future__ import annotations

from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.cpu import jit
from vllm_fl.ops import Spec
from vllm_fl.ops.backends import reference
from vllm_fl.ops.samples import TOLERANCE, mismatch

_GEMV_TOKENS = 12
_VECTOR = 16


@cache
def weight_dtypes() -> tuple[torch.dtype, ...]:
    """Return the dtypes of the weights that the kernels take. Without numba, there are none."""
    if jit.lack():
        return ()
    from llvmlite.binding import get_host_cpu_features

    has_float16 = get_host_cpu_features().get("f16c", True)  # only x86 may lack it
    return (torch.float32, torch.bfloat16, torch.float16)[: 3 if has_float16 else 2]


def limits(spec: Spec) -> str | None:
    """Return why the ``linear`` kernel does not take a weight, or ``None``."""
    return f"needs a multiple of {_VECTOR} columns" if spec["columns"] % _VECTOR else jit.lack()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, computed in float32."""
    # vLLM's parameters would run Python for each attribute that is read.
    with torch._C.DisableTorchFunctionSubclass():
        shape = weight.shape
        if (
            x.dtype is torch.float32
            and weight.dtype in weight_dtypes()
            and x.is_cpu
            and weight.is_cpu
            and len(shape) == 2
            and shape[1] == x.shape[-1]
            and not shape[1] % _VECTOR
            and shape.numel()
            and weight.is_contiguous()
        ):
            return matmul(x, (weight, None, None, *shape), 0, bias)
    return F.linear(x, weight, bias)


def matmul(x: Tensor, weight: tuple[Any, ...], group_size: int, bias: Tensor | None) -> Tensor:
    """Multiply float32 tokens by a weight that is given as ``weight_reader`` describes."""
    values, _, offsets, rows, columns = weight
    tokens, y = x.numel() // columns, x.new_empty(*x.shape[:-1], rows)
    is_fused = bias is not None and (bias.dtype, bias.shape, bias.stride()) == (
        y.dtype,
        (rows,),
        (1,),
    )
    name = "gemv" if tokens <= _GEMV_TOKENS else "gemm"
    kernel = jit.load(name, values.dtype, group_size, offsets is not None)
    kernel(*weight, bias if is_fused else None, x.contiguous(), y, tokens)
    return y if bias is None or is_fused else y.add_(bias)


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Compare both kernels with torch's matmul, for each dtype that a weight may come to have."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    rows, columns = min(spec["rows"], 48 + spec["rows"] % 48), spec["columns"]
    for dtype, tokens in product(weight_dtypes(), (1, 7, 41, 150)):
        x, weight, bias = normal(tokens, columns), normal(rows, columns).to(dtype), normal(rows)
        found, expected = linear(x, weight, bias), F.linear(x, weight.float(), bias)
        if problem := mismatch(found, expected, TOLERANCE[torch.float32]):
            return problem
    return None


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A grouped matmul: ``linear`` for each expert that has tokens."""
    with torch._C.DisableTorchFunctionSubclass():
        return reference.grouped_linear(rows, weights.data, ends, linear)


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """MoE experts by that grouped matmul."""
    gate = partial(reference.activate, activation=activation)
    return reference.grouped_experts(x, w13, w2, weights, ids, gate, grouped_linear)


def expert_limits(spec: Spec) -> str | None:
    """Return why the ``fused_experts`` kernel does not take these experts, or ``None``."""
    first, second = (Spec.of("linear", spec.dtype, columns=spec[n]) for n in ("size", "inner"))
    return limits(first) or limits(second)
