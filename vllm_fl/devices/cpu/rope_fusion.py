"""Fuses the five operators of transformers' rotary embedding in a CPU graph into one kernel.

From vLLM 0.35 many models run as transformers wrote them, and so have no layer that we could swap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.graphs import Node, TensorRef
from vllm_fl.devices.cpu.openmp import floats

_PATTERN = ["mul", "neg", "cat", "mul", "add"]


def build() -> Any:
    """Return the fusion pass."""
    return fuse


def fuse(nodes: list[Node], uses: Counter[int]) -> Iterator[Node]:
    """Yield the graph's nodes, with each rotary embedding as one."""
    at = 0
    while at < len(nodes):
        fused = _match(nodes[at : at + len(_PATTERN)], uses)
        yield fused or nodes[at]
        at += len(_PATTERN) if fused else 1


def _match(nodes: list[Node], uses: Counter[int]) -> Node | None:
    """Return the fused node for this pattern, or ``None`` if the nodes do not match it.

    ``x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin``
    """
    if [node.name for node in nodes] != _PATTERN or any(node.arguments[1] for node in nodes):
        return None
    inputs = [node.arguments[0] for node in nodes]
    *between, y = (node.arguments[2].get(0) for node in nodes)
    straight, negated, swapped, crossed = between
    match inputs:
        case [(TensorRef() as x, TensorRef() as cos), _, _, (_, TensorRef() as sin), _] if (
            len(x.shape) == 4
        ):
            (batch, heads, tokens, size), half = x.shape, x.shape[3] // 2
        case _:
            return None
    low, high = (
        TensorRef(x.storage, x.dtype, x.offset + skipped, (*x.shape[:3], half), x.strides)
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
        return Node("rotation", _rotate.alone, (x, cos, sin, y, heads, tokens, half, *strides))
    return None


def _kernel(
    inputs: int,
    cosines: int,
    sines: int,
    outputs: int,
    heads: int,
    tokens: int,
    half: int,
    x_head: int,
    x_token: int,
    y_head: int,
    y_token: int,
    cos_token: int,
    sin_token: int,
) -> None:
    for token in range(tokens):
        cos = floats(cosines, token * cos_token)
        sin = floats(sines, token * sin_token)
        for head in range(heads):
            x = floats(inputs, head * x_head + token * x_token)
            y = floats(outputs, head * y_head + token * y_token)
            for i in range(half):
                y[i] = x[i] * cos[i] - x[half + i] * sin[i]
                y[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i]


_rotate = openmp.Compiled(_kernel, exact=True)
