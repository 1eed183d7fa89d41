"""How each format lays a layer out, and how its tensors become those of ``ops.quantized``."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Convert = Callable[[Tensor, str], Tensor]
"""Takes a checkpoint's tensor and the scheme's kind."""


class Layout(NamedTuple):
    weight: str
    scales: str
    zeros: str
    unused: tuple[str, ...]
    """What a checkpoint may hold beside those three."""

    to_weight: Convert
    to_offsets: Convert
    is_packed: bool = True
    output_dim: int = 0


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _signed(words: Tensor, kind: str) -> Tensor:
    """Every format packs its values with half their range added, which flips their top bit."""
    if kind == "int4":
        return (_bytes(words) ^ 0x88).view(torch.int32)
    return (_bytes(words) ^ 0x80).view(torch.int8)


def _offsets(words: Tensor, kind: str) -> Tensor:
    """From zero points that are packed along the last axis."""
    codes = _bytes(words)
    if kind == "int4":
        return 8 - torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).float()
    return 128 - codes.float()


def _in_awq_order(values: Tensor) -> Tensor:
    """A word of AWQ's holds its even rows, then its odd ones."""
    return torch.unflatten(values, -1, (-1, 2, 4)).mT.flatten(-3)


def _awq_weight(words: Tensor, kind: str) -> Tensor:
    """AWQ packs rows together, and we pack columns."""
    even, odd = _bytes(words).unflatten(-2, (-1, 2)).unbind(-2)
    pairs = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), dim=-1).flatten(-2)
    return _signed(_in_awq_order(pairs).mT, kind)


def _gptq_offsets(words: Tensor, kind: str) -> Tensor:
    """The first format stores each zero point less one, and GPTQModel subtracts whole words."""
    return _offsets(words + (0x11111111 if kind == "int4" else 0x01010101), kind).mT


def _compressed_offsets(zeros: Tensor, kind: str) -> Tensor:
    return _offsets(zeros.mT, kind).mT if zeros.dtype == torch.int32 else -zeros.float()


_PLAIN = Layout(
    "weight",
    "weight_scale",
    "weight_zero_point",
    ("input_scale", "input_zero_point"),  # a kernel that rounds its inputs measures each token
    lambda weight, kind: weight.view(torch.uint8) if kind == "fp8" else weight,
    _compressed_offsets,
    is_packed=False,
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
        is_packed=True,
    ),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ._replace(to_offsets=lambda words, kind: _offsets(words, kind).mT),
    "awq": _GPTQ._replace(
        unused=(),
        to_weight=_awq_weight,
        to_offsets=lambda words, kind: _in_awq_order(_offsets(words, kind)).mT,
    ),
}
