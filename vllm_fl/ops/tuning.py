"""Measures which of a kernel's ways to multiply is the fastest, for each number of tokens."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.kernel import Spec, Way
from vllm_fl.ops.samples import TOLERANCE, mismatch

TOKENS = (1, 2, 4, 8, 16, 32, 64, 256)
"""A plan names a way for each. Any other count takes that of the next larger, or the last."""

# A model reads each weight once a step, and so from memory. Timing one weight again and again
# would favour the way that suits a cache, so each call gets the next part of a large pool.
_POOL_VALUES = 2**25
_WEIGHT_VALUES = 2**22
_ROUNDS, _SOME, _LOST = 7, 16, 1.3


class WrongProductError(Exception):
    pass


def plan(ways: Mapping[str, Way], spec: Spec) -> tuple[str, ...]:
    size = spec["columns"]
    rows = min(spec["rows"], max(1, _WEIGHT_VALUES // size // 48) * 48 + spec["rows"] % 48)
    pool = torch.ones(max(2, _POOL_VALUES // (rows * size)), rows, size, dtype=spec.dtype)
    weights, generator = itertools.cycle(pool), torch.Generator().manual_seed(0)
    known = torch.randn(rows, size, dtype=spec.dtype, generator=generator)
    ways, winners = dict(ways), []
    for tokens in TOKENS:
        x = torch.randn(tokens, size, dtype=spec.dtype, generator=generator)
        expected = F.linear(x, known)
        for name, way in ways.items():
            if problem := mismatch(way(x, known, None), expected, TOLERANCE[spec.dtype]):
                raise WrongProductError(f"its way {name} {problem}")
        calls = min(8, max(1, _WEIGHT_VALUES // (rows * size * -(-tokens // 8))))
        rounds = [[_seconds(w, x, weights, calls) for w in ways.values()] for _ in range(_ROUNDS)]
        best = dict(zip(ways, map(min, zip(*rounds, strict=True)), strict=True))
        winners.append(min(best, key=best.__getitem__))
        for name in itertools.takewhile(winners[-1].__ne__, best):
            if tokens >= _SOME and best[name] > _LOST * best[winners[-1]]:
                del ways[name]  # it suits fewer tokens, and would only fall further behind
    return tuple(winners)


def _seconds(way: Way, x: Tensor, weights: Iterator[Tensor], calls: int) -> float:
    start = time.perf_counter()
    for weight in itertools.islice(weights, calls):
        way(x, weight, None)
    return time.perf_counter() - start


def describe(winners: tuple[str, ...]) -> str:
    """Such as ``narrow up to 4 tokens, wide up to 64 tokens, then oneDNN``."""
    turns = zip(winners, winners[1:], TOKENS, strict=False)
    parts = [f"{name} up to {tokens} tokens" for name, after, tokens in turns if name != after]
    return ", ".join([*parts, f"then {winners[-1]}"]) if parts else f"always {winners[-1]}"
