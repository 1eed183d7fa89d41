"""Quantized weights that are kept in the model's dtype, on a device that has no kernel for them.

An update brings a weight's values and its scales one by one, in any order. So the first of them
takes the scales out of the weight again, and ``finish`` puts them back before the next step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vllm_fl.ops import quantization

_unscaled = WeakTensorKeyDictionary()
"""The expanded weights that hold bare values for now, each with its scales and offsets."""


def expand(weight: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> None:
    """Replace a parameter's quantized data with the plain weight."""
    if weight.is_floating_point():
        return
    finish()  # a layerwise reload copies the result over a weight that may be unscaled now
    plain = weight.new_empty(*weight.shape[:-1], quantization.columns(weight), dtype=dtype)
    for target, codes, factors, shifts in _by_expert(plain, weight, scales, offsets):
        target.copy_(quantization.dequantize(codes, factors, shifts, dtype))
    weight.data = plain


def unscale(weight: Tensor, scales: Tensor, offsets: Tensor | None) -> None:
    """Make an expanded weight ready for an update. Does nothing to any other."""
    if not weight.is_floating_point() or weight in _unscaled:
        return
    _unscaled[weight] = scales, offsets
    for matrix, factors, shifts in _by_expert(weight, scales, offsets):
        values = matrix.float().view(*factors.shape, -1) / factors.float()[..., None]
        if shifts is not None:  # only integers have offsets
            values = (values - shifts.float()[..., None] + 0.5).floor()
        matrix.copy_(values.masked_fill(factors[..., None] == 0, 0).flatten(1))


def finish() -> None:
    """Scale the weights that an update has touched."""
    while _unscaled:
        weight, parts = _unscaled.popitem()
        for matrix, factors, shifts in _by_expert(weight, *parts):
            matrix.copy_(quantization.dequantize(matrix, factors, shifts, matrix.dtype))


def _by_expert(*tensors: Tensor | None) -> Iterator[list[Any]]:
    """Yield the matrices of these tensors, one expert at a time, to bound the memory in use."""
    first: Any = tensors[0]
    for index in range(len(first)) if first.dim() == 3 else [...]:
        yield [x if x is None else x.data[index] for x in tensors]
