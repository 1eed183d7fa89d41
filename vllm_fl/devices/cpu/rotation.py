"""Finds transformers' rotary embedding on a tape, and makes one kernel of its five steps.

From vLLM 0.35 many models run as transformers wrote them, and so have no layer that we could swap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from vllm_fl.devices.cpu import team
from vllm_fl.devices.cpu.tape import Place, Step
from vllm_fl.devices.cpu.team import floats

_PATTERN = ["mul", "neg", "cat", "mul", "add"]


def build() -> Any:
    return fuse


def fuse(steps: list[Step], uses: Counter[int]) -> Iterator[Step]:
    at = 0
    while at < len(steps):
        fused = _match(steps[at : at + len(_PATTERN)], uses)
        yield fused or steps[at]
        at += len(_PATTERN) if fused else 1


def _match(steps: list[Step], uses: Counter[int]) -> Step | None:
    """``x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin``."""
    if [step.name for step in steps] != _PATTERN or any(step.arguments[1] for step in steps):
        return None
    inputs = [step.arguments[0] for step in steps]
    *between, y = (step.arguments[2].get(0) for step in steps)
    straight, negated, swapped, crossed = between
    match inputs:
        case [(Place() as x, Place() as cos), _, _, (_, Place() as sin), _] if len(x.shape) == 4:
            (batch, heads, tokens, size), half = x.shape, x.shape[3] // 2
        case _:
            return None
    low, high = (
        Place(x.storage, x.dtype, x.offset + skipped, (*x.shape[:3], half), x.strides)
        for skipped in (0, half)
    )
    if (
        inputs[1:] == [(high,), ([negated, low], -1), (swapped, sin), (straight, crossed)]
        and all(each and uses[each.storage] == 2 for each in between)
        and (batch, size % 2) == (1, 0)
        and cos.shape == sin.shape == (1, 1, tokens, size)
        and all(each.dtype is torch.float32 and each.strides[3] == 1 for each in (x, cos, sin, y))
    ):
        strides = (*x.strides[1:3], *y.strides[1:3], cos.strides[2], sin.strides[2])
        return Step("rotation", _rotate.alone, (x, cos, sin, y, heads, tokens, half, *strides))
    return None


def _kernel(arguments: Any) -> None:
    half = arguments[6]
    for token in range(arguments[5]):
        cos = floats(arguments[1], token * arguments[11])
        sin = floats(arguments[2], token * arguments[12])
        for head in range(arguments[4]):
            x = floats(arguments[0], head * arguments[7] + token * arguments[8])
            y = floats(arguments[3], head * arguments[9] + token * arguments[10])
            for i in range(half):
                y[i] = x[i] * cos[i] - x[half + i] * sin[i]
                y[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i]


_rotate = team.Compiled(_kernel, exact=True)
