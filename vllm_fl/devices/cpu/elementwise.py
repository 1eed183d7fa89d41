"""Float32 kernels for RMS norm, the SiLU gate and RoPE, each as one call.

In torch each takes several operators. After a GEMM has swept the processor's caches, an operator's
overhead costs far more than a few tokens' arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import floats
from vllm_fl.ops.backends import reference

_EPS_UNIT = 2.0**-60  # kernels take only integers, so eps is passed in this unit


def build() -> dict[str, Callable[..., Any]]:
    """Return these kernels by operator name."""
    functions = (rms_norm, fused_add_rms_norm, silu_and_mul, rotary_embedding)
    return {function.__name__: function for function in functions}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm."""
    if not _is_row(weight, x):
        return reference.rms_norm(x, weight, eps)
    x = x.contiguous()
    y, count = torch.empty_like(x), x.numel()
    places = (x, 0, 0, y, weight)
    _norm(*places, count, weight.numel(), int(eps / _EPS_UNIT), work=count)
    return y


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Residual add and RMS norm. Returns the norm and the new residual."""
    if not (_is_row(weight, x) and _is_plain(residual) and residual.shape == x.shape):
        return reference.fused_add_rms_norm(x, residual, weight, eps)
    x, residual = x.contiguous(), residual.contiguous()
    y, total, count = torch.empty_like(x), torch.empty_like(x), x.numel()
    places = (x, residual, total, y, weight)
    _norm(*places, count, weight.numel(), int(eps / _EPS_UNIT), work=count)
    return y, total


def silu_and_mul(x: Tensor) -> Tensor:
    """The SiLU gate."""
    *leading, width = x.shape
    if width % 2 or not _is_plain(x):
        return reference.silu_and_mul(x)
    x = x.contiguous()
    y, count = x.new_empty(*leading, width // 2), x.numel()
    _gate(x, y, count // width, width // 2, work=count)
    return y


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool
) -> tuple[Tensor, Tensor]:
    """RoPE on queries and keys."""
    rows = cos_sin.index_select(0, positions)  # this bounds-checks the positions
    if not (_fits(query, rows) and _fits(key, rows) and _is_plain(rows)):
        return reference.rotary_embedding(positions, query, key, cos_sin, neox)
    return _rotated(query, rows, neox), _rotated(key, rows, neox)


def _rotated(x: Tensor, rows: Tensor, neox: bool) -> Tensor:
    y, half = x.new_empty(x.shape), rows.shape[1] // 2
    sizes = (*x.shape, *x.stride(), half, neox)
    _rotate(x, rows, y, *sizes, work=y.numel())
    return y


def _is_plain(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_cpu and x.numel() > 0


def _is_row(weight: Tensor, x: Tensor) -> bool:
    same = weight.dtype is x.dtype and weight.shape == x.shape[-1:]
    return same and _is_plain(x) and weight.is_cpu and weight.is_contiguous()


def _fits(x: Tensor, rows: Tensor) -> bool:
    shape, (tokens, width) = x.shape, rows.shape
    return len(shape) == 3 and shape[0] == tokens and shape[2] >= width and _is_plain(x)


@openmp.Compiled
def _norm(
    inputs: int,
    residual: int,
    totals: int,
    outputs: int,
    weights: int,
    count: int,
    size: int,
    eps_units: int,
) -> None:
    weight, eps = floats(weights, 0), np.float32(eps_units * _EPS_UNIT)
    for row in openmp.share(count // size):
        x, y = floats(inputs, row * size), floats(outputs, row * size)
        if residual:
            other, total = floats(residual, row * size), floats(totals, row * size)
            for i in range(size):
                total[i] = x[i] + other[i]
            x = total
        squares = np.float32(0)
        for i in range(size):
            squares += x[i] * x[i]
        scale = np.float32(1 / math.sqrt(squares / np.float32(size) + eps))
        for i in range(size):
            y[i] = x[i] * scale * weight[i]


@openmp.Compiled
def _gate(inputs: int, outputs: int, rows: int, size: int) -> None:
    one = np.float32(1)
    for row in openmp.share(rows):
        gate, up = floats(inputs, 2 * row * size), floats(inputs, (2 * row + 1) * size)
        y = floats(outputs, row * size)
        for i in range(size):
            small = openmp.exp(-abs(gate[i]))
            y[i] = gate[i] * (small if gate[i] < 0 else one) / (one + small) * up[i]


@openmp.Compiled
def _rotate(
    inputs: int,
    cos_sin: int,
    outputs: int,
    tokens: int,
    heads: int,
    size: int,
    by_token: int,
    by_head: int,
    by_feature: int,
    half: int,
    neox: int,
) -> None:
    step, partner = (1, half) if neox else (2, 1)
    for token in openmp.share(tokens):
        angles = floats(cos_sin, 2 * token * half)
        for head in range(heads):
            x = floats(inputs, token * by_token + head * by_head)
            y = floats(outputs, (token * heads + head) * size)
            for i in range(half):
                a, b = x[i * step * by_feature], x[(i * step + partner) * by_feature]
                y[i * step] = a * angles[i] - b * angles[half + i]
                y[i * step + partner] = b * angles[i] + a * angles[half + i]
            for i in range(2 * half, size):
                y[i] = x[i * by_feature]
