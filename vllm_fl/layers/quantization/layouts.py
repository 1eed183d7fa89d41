"""How each checkpoint format names and packs a quantized layer's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_Convert = Callable[[Tensor, str], Tensor]
"""Converts a checkpoint's tensor, given the scheme's kind."""


class Layout(NamedTuple):
    """The names of a quantized layer's tensors in one format, and how to convert them."""

    weight: str
    scales: str
    zeros: str
    unused: tuple[str, ...]
    """What a checkpoint may hold beside those three."""

    to_weight: _Convert
    to_offsets: _Convert
    dtype: torch.dtype | None = torch.int32
    """The weight's dtype in the checkpoint; ``None`` for its kind's own."""

    output_dim: int = 0


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _signed(words: Tensor, kind: str) -> Tensor:
    """Convert packed unsigned values to signed ones.

    Formats store a value plus half of its range, so flipping the top bit restores it.
    """
    if kind == "int4":
        return (_bytes(words) ^ 0x88).view(torch.int32)
    return (_bytes(words) ^ 0x80).view(torch.int8)


def _offsets(words: Tensor, kind: str) -> Tensor:
    """Convert zero points that are packed along the last axis to offsets."""
    codes = _bytes(words)
    if kind == "int4":
        return 8 - torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).float()
    return 128 - codes.float()


def _in_awq_order(values: Tensor) -> Tensor:
    """Undo AWQ's interleaving: a word holds its even rows, then its odd ones."""
    return torch.unflatten(values, -1, (-1, 2, 4)).mT.flatten(-3)


def _awq_weight(words: Tensor, kind: str) -> Tensor:
    """Repack an AWQ weight, whose words hold rows, into words that hold columns."""
    even, odd = _bytes(words).unflatten(-2, (-1, 2)).unbind(-2)
    pairs = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), dim=-1).flatten(-2)
    return _signed(_in_awq_order(pairs).mT, kind)


def _gptq_offsets(words: Tensor, kind: str) -> Tensor:
    """Convert GPTQ v1's zero points, which are stored minus one.

    GPTQModel subtracts the ones from whole packed words, so we add them back the same way.
    """
    return _offsets(words + (0x11111111 if kind == "int4" else 0x01010101), kind).mT


def _compressed_offsets(zeros: Tensor, kind: str) -> Tensor:
    return _offsets(zeros.mT, kind).mT if zeros.dtype == torch.int32 else -zeros.float()


def _modelslim_weight(weight: Tensor, kind: str) -> Tensor:
    """Repack 4-bit weights, of which ModelSlim keeps two rows in a byte, and not two columns."""
    if kind != "int4":
        return weight
    even, odd = _bytes(weight).unflatten(-1, (-1, 2)).unbind(-1)
    rows = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), dim=-2)
    return rows.flatten(-3, -2).view(torch.int32)


_PLAIN = Layout(
    "weight",
    "weight_scale",
    "weight_zero_point",
    ("input_scale", "input_zero_point"),  # our kernels compute a scale for each token
    lambda weight, kind: weight.view(torch.uint8) if kind == "fp8" else weight,
    _compressed_offsets,
    dtype=None,
)
_GPTQ = Layout(
    "qweight",
    "scales",
    "qzeros",
    ("g_idx",),
    lambda words, kind: _signed(words.mT, kind),
    _gptq_offsets,
    output_dim=1,
)

LAYOUTS = {
    "plain": _PLAIN,
    "blocks": _PLAIN._replace(scales="weight_scale_inv"),
    "packed": _PLAIN._replace(
        weight="weight_packed",
        unused=("weight_shape", *_PLAIN.unused),
        to_weight=_signed,
        dtype=torch.int32,
    ),
    "modelslim": _PLAIN._replace(
        zeros="weight_offset",
        unused=("scale_bias",),  # it corrects the vendor's kernel for 4-bit weights and int8 inputs
        to_weight=_modelslim_weight,
        to_offsets=lambda zeros, kind: -zeros.float(),
    ),
    "mxfp4": _PLAIN._replace(
        unused=(), to_weight=lambda codes, kind: _bytes(codes).view(torch.int16), dtype=torch.uint8
    ),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ._replace(to_offsets=lambda words, kind: _offsets(words, kind).mT),
    "awq": _GPTQ._replace(
        unused=(),
        to_weight=_awq_weight,
        to_offsets=lambda words, kind: _in_awq_order(_offsets(words, kind)).mT,
    ),
}
