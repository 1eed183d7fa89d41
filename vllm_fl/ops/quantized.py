"""The operators on quantized weights, in plain torch.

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

from vllm_fl.device.copies import upload

STORAGE = {"int8": torch.int8, "int4": torch.int32, "fp8": torch.uint8}
"""A word holds eight signed 4-bit values, the first lowest. FP8 is e4m3, which few chips know."""


def scale_dtype(kind: str, round_inputs: bool, dtype: torch.dtype) -> torch.dtype:
    """FP8's scales are too small for float16, and integer products apply theirs in float32."""
    return torch.float32 if kind == "fp8" or round_inputs else dtype


def dequantize(
    weight: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if weight.dtype == torch.int8:
        values = weight.float()
    else:  # a table, since an NPU shifts bits on its slow AI CPU
        codes = weight.view(torch.uint8).flatten().int()
        values = _table(weight.dtype, weight.device).index_select(0, codes)
    values = values.view(*scales.shape, -1)
    if offsets is not None:
        values += offsets.float()[..., None]
    return values.mul_(scales.float()[..., None]).flatten(1).to(dtype)


@cache
def _table(storage: torch.dtype, device: torch.device) -> Tensor:
    """The values in each byte."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")[:, None]
    if storage == torch.uint8:
        return upload(codes.view(torch.float8_e4m3fn).float(), device)
    return upload((torch.cat((codes << 4, codes), dim=1).view(torch.int8) >> 4).float(), device)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    round_inputs: bool,
) -> Tensor:
    """With ``round_inputs``, a kernel may round each token to int8, if that makes it faster."""
    return F.linear(x, dequantize(weight, scales, offsets, x.dtype), bias)


def quantized_grouped_linear(
    rows: Tensor,
    weights: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    ends: Tensor,
    round_inputs: bool,
    product: Callable[..., Tensor] = quantized_linear,
) -> Tensor:
    """Each group of rows times its own weight. It waits for ``ends``, to skip the idle weights."""
    output, start = rows.new_empty(len(rows), weights.shape[1]), 0
    for group, end in enumerate(ends.tolist()):
        if start < end:
            parts = weights[group], scales[group], None if offsets is None else offsets[group]
            output[start:end] = product(rows[start:end], *parts, None, round_inputs)
        start = end
    return output
