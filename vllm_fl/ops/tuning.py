"""Measures which GEMM kernel is the fastest for each token count."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.kernel import GemmKernel, Spec
from vllm_fl.ops.samples import TOLERANCE, mismatch

TOKENS = (1, 2, 4, 8, 16, 32, 64, 256)
"""The measured token counts. Any other takes the kernel of the next larger one, or of the last."""

# A model reads each weight once a step, and so from memory. Timing one weight again and again
# would favour the kernel that suits a cache, so each call gets the next part of a large pool.
_POOL_VALUES = 2**25
_WEIGHT_VALUES = 2**22
_ROUNDS, _SOME, _LOST = 7, 16, 1.3


class WrongResultError(Exception):
    """A GEMM kernel gave a wrong result."""


def plan(gemm_kernels: Mapping[str, GemmKernel], spec: Spec) -> tuple[str, ...]:
    """Check and time the kernels. Returns the fastest one's name for each count in ``TOKENS``."""
    size = spec["columns"]
    rows = min(spec["rows"], max(1, _WEIGHT_VALUES // size // 48) * 48 + spec["rows"] % 48)
    pool = torch.ones(max(2, _POOL_VALUES // (rows * size)), rows, size, dtype=spec.dtype)
    weights, generator = itertools.cycle(pool), torch.Generator().manual_seed(0)
    known = torch.randn(rows, size, dtype=spec.dtype, generator=generator)
    gemm_kernels, winners = dict(gemm_kernels), []
    for tokens in TOKENS:
        x = torch.randn(tokens, size, dtype=spec.dtype, generator=generator)
        expected = F.linear(x, known)
        for name, gemm in gemm_kernels.items():
            if problem := mismatch(gemm(x, known, None), expected, TOLERANCE[spec.dtype]):
                raise WrongResultError(f"its kernel {name} {problem}")
        calls = min(8, max(1, _WEIGHT_VALUES // (rows * size * -(-tokens // 8))))
        rounds = [
            [_seconds(w, x, weights, calls) for w in gemm_kernels.values()] for _ in range(_ROUNDS)
        ]
        best = dict(zip(gemm_kernels, map(min, zip(*rounds, strict=True)), strict=True))
        winners.append(min(best, key=best.__getitem__))
        for name in itertools.takewhile(winners[-1].__ne__, best):
            if tokens >= _SOME and best[name] > _LOST * best[winners[-1]]:
                del gemm_kernels[name]  # it suits fewer tokens, and would only fall further behind
    return tuple(winners)


def _seconds(gemm: GemmKernel, x: Tensor, weights: Iterator[Tensor], calls: int) -> float:
    start = time.perf_counter()
    for weight in itertools.islice(weights, calls):
        gemm(x, weight, None)
    return time.perf_counter() - start


def describe(winners: tuple[str, ...]) -> str:
    """Describe a plan, as in ``gemv up to 4 tokens, gemm_tiled up to 64 tokens, then oneDNN``."""
    turns = zip(winners, winners[1:], TOKENS, strict=False)
    parts = [f"{name} up to {tokens} tokens" for name, after, tokens in turns if name != after]
    return ", ".join([*parts, f"then {winners[-1]}"]) if parts else f"always {winners[-1]}"
