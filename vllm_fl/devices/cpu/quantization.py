"""The CPU's quantized matmuls. They accumulate in float32, and never quantize their inputs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.cpu import jit, linear
from vllm_fl.ops import Spec, quantization

# From this many half-precision tokens, torch's matmul on dequantized pieces is faster.
_MANY_TOKENS = 33
_PIECE_VALUES = 2**22


def limits(spec: Spec) -> str | None:
    """Return why these kernels do not take a weight, or ``None``."""
    if spec["columns"] // spec["groups"] % 16:
        return "needs groups of a multiple of 16 columns"
    return jit.lack()


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    round_inputs: bool,
) -> Tensor:
    """A quantized matmul, which reads only the packed weight."""
    columns = x.shape[-1]
    if columns != (width := quantization.columns(weight)):  # the kernel would read past its end
        raise ValueError(f"an input of {columns} columns meets a weight of {width}")
    if x.dtype is torch.float32:
        return linear.matmul(x, *_for_kernels(weight, scales, offsets), bias)
    if x.numel() < _MANY_TOKENS * columns:
        return linear.matmul(x.float(), *_for_kernels(weight, scales, offsets), bias).to(x.dtype)
    height, found = max(_PIECE_VALUES // columns, 1), []
    for start in range(0, len(weight), height):
        rows = slice(start, start + height)
        piece = weight[rows], scales[rows], None if offsets is None else offsets[rows]
        found.append(F.linear(x, dequantize(*piece, x.dtype), None if bias is None else bias[rows]))
    return found[0] if len(found) == 1 else torch.cat(found, dim=-1)


def quantized_grouped_linear(
    rows: Tensor,
    weights: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    ends: Tensor,
    round_inputs: bool,
) -> Tensor:
    """A grouped matmul: ``quantized_linear`` for each expert in turn."""
    parts = weights, scales, offsets
    return quantization.quantized_grouped_linear(rows, *parts, ends, round_inputs, quantized_linear)


def dequantize(
    weight: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return the plain weight."""
    plain = weight.new_empty(len(weight), quantization.columns(weight), dtype=torch.float32)
    fields, group_size = _for_kernels(weight, scales, offsets)
    jit.load("dequantize", weight.dtype, group_size, offsets is not None)(*fields, plain)
    return plain.to(dtype)


def _for_kernels(
    weight: Tensor, scales: Tensor, offsets: Tensor | None
) -> tuple[tuple[Any, ...], int]:
    """Return a weight and its group size, as ``weight_reader`` describes them."""
    (rows, groups), columns = scales.shape, quantization.columns(weight)
    group_size = columns // groups if groups > 1 or offsets is not None else 0
    shifts = None if offsets is None else offsets.float()
    return (weight, scales.float(), shifts, rows, columns), group_size
