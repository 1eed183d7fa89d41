"""The CPU's quantized matmuls. They accumulate in float32, and never quantize their inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_fl.devices.cpu import jit, linear
from vllm_fl.ops import Spec, quantization

_KINDS = {torch.int8: 0, torch.int32: 1, torch.uint8: 2}
"""The numbers of the kinds in ``dequant_gemm``, which cannot be imported without numba."""

# Above this many tokens, it is faster to dequantize the weight in pieces and use a plain GEMM.
_DECODED_TOKENS = 32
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
    """A quantized matmul: fused for a few tokens, and dequantized piece by piece for more."""
    *batch, columns = x.shape
    tokens = x.numel() // columns
    if tokens > _DECODED_TOKENS:
        return _in_pieces(x, weight, scales, offsets, bias)
    inputs = x.float().contiguous()
    y = inputs.new_empty(*batch, weight.shape[0])
    _run(0, weight, scales, offsets, columns, y, inputs, tokens)
    if bias is not None:
        y += bias
    return y if inputs is x else y.to(x.dtype)


def _in_pieces(
    x: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None
) -> Tensor:
    height, found = max(_PIECE_VALUES // x.shape[-1] // 48, 1) * 48, []
    for start in range(0, len(weight), height):
        rows = slice(start, start + height)
        piece = weight[rows], scales[rows], None if offsets is None else offsets[rows]
        plain = dequantize(*piece, x.dtype)
        found.append(linear.linear(x, plain, None if bias is None else bias[rows]))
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
    rows, columns = len(weight), _columns(weight)
    plain = weight.new_empty(rows, columns, dtype=torch.float32)
    _run(1, weight, scales, offsets, columns, plain)
    return plain.to(dtype)


def _columns(weight: Tensor) -> int:
    return weight.shape[1] * (8 if weight.dtype is torch.int32 else 1)


def _run(
    kernel: int, weight: Tensor, scales: Tensor, offsets: Any, columns: int, *rest: Tensor | int
) -> None:
    rows, groups = scales.shape
    if columns != _columns(weight):  # the kernel would read past its end
        raise ValueError(f"an input of {columns} columns meets a weight of {_columns(weight)}")
    scaling, shifts = (int(groups > 1), 0) if offsets is None else (2, offsets.float())
    run = jit.load("dequant_gemm", _KINDS[weight.dtype], scaling)[kernel]
    run(weight, scales.float(), shifts, rows, columns, groups, *rest)
