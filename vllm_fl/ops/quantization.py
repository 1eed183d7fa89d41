"""The reference operators for quantized weights.

Every checkpoint format is brought to one form. A weight of ``[rows, columns]`` stands for
``(values + offsets) * scales``, where the last two are ``[rows, groups]`` and a group is a run of
columns. The weight's dtype says how it holds its values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.tensors import upload

STORAGE = {"int8": torch.int8, "int4": torch.int32, "fp8": torch.uint8, "fp4": torch.int16}
"""The dtype of each kind's weight. FP8 is e4m3, and FP4 is e2m1."""

PACKED = {torch.int32: 8, torch.int16: 4}
"""How many 4-bit values an element holds, the first one in its lowest bits."""

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def scale_dtype(kind: str, round_inputs: bool, dtype: torch.dtype) -> torch.dtype:
    """Return the scales' dtype: float32 for the tiny ones of floats, and for integer matmuls."""
    return torch.float32 if kind in ("fp8", "fp4") or round_inputs else dtype


def columns(weight: Tensor) -> int:
    """Return the number of values in a weight's row."""
    return weight.shape[-1] * PACKED.get(weight.dtype, 1)


def values(weight: Tensor) -> Tensor:
    """Return a weight's values as a new float32 tensor, without scales or offsets."""
    if weight.dtype == torch.int8 or weight.is_floating_point():
        return weight.to(torch.float32, copy=True)
    # A table, since an NPU shifts bits on its slow AI CPU.
    codes = weight.view(torch.uint8).flatten().int()
    return _table(weight.dtype, weight.device).index_select(0, codes).view(*weight.shape[:-1], -1)


def dequantize(
    weight: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return ``(values + offsets) * scales`` as a plain weight."""
    groups = values(weight).view(*scales.shape, -1)
    if offsets is not None:
        groups += offsets.float()[..., None]
    return groups.mul_(scales.float()[..., None]).flatten(-2).to(dtype)


@cache
def _table(storage: torch.dtype, device: torch.device) -> Tensor:
    """Return a lookup table from each byte to the one or two values in it."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")[:, None]
    if storage == torch.uint8:
        return upload(codes.view(torch.float8_e4m3fn).float(), device)
    if storage == torch.int16:
        numbers = torch.tensor([*_FP4, *(-x for x in _FP4)], dtype=torch.float32, device="cpu")
        return upload(numbers[torch.cat((codes & 15, codes >> 4), dim=1).long()], device)
    return upload((torch.cat((codes << 4, codes), dim=1).view(torch.int8) >> 4).float(), device)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    round_inputs: bool,
) -> Tensor:
    """``F.linear`` on the dequantized weight.

    With ``round_inputs``, kernels may use int8 inputs.
    """
    return F.linear(x, dequantize(weight, scales, offsets, x.dtype), bias)


def quantized_grouped_linear(
    rows: Tensor,
    weights: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    ends: Tensor,
    round_inputs: bool,
    matmul: Callable[..., Tensor] = quantized_linear,
) -> Tensor:
    """A grouped matmul on quantized weights. It syncs on ``ends``, to skip the idle experts."""
    output, start = rows.new_empty(len(rows), weights.shape[1]), 0
    for group, end in enumerate(ends.tolist()):
        if start < end:
            parts = weights[group], scales[group], None if offsets is None else offsets[group]
            output[start:end] = matmul(rows[start:end], *parts, None, round_inputs)
        start = end
    return output
