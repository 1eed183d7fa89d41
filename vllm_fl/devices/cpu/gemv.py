"""The matmul kernel for a few tokens (GEMV).

It is bound by memory. Reading four distant rows of the weight at once keeps more loads in flight
than BLAS or oneDNN do, even on weights that were packed for them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from torch import Tensor

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import floats

_ROWS = 4


def build(rows: int, streams: int = _ROWS) -> Callable[..., Tensor] | None:
    """Return the kernel that reads ``streams`` (4 or 8) rows at once.

    Returns ``None`` if that number does not divide ``rows``.
    """
    kernel = multiply if streams == _ROWS else _multiply_singly
    return partial(matmul, kernel) if rows % streams == 0 else None


def matmul(kernel: Callable[..., None], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``x @ weight.T + bias`` by a compiled kernel.

    ``x`` and ``weight`` must be contiguous.
    """
    rows, size = weight.shape
    y = x.new_empty(*x.shape[:-1], rows)
    kernel(x, weight, y, x.numel() // size, rows, size)
    return y if bias is None else y.add_(bias)


@openmp.inlined
def _two_tokens(rows: Any, x: Any, z: Any, size: int) -> Any:
    """Dot four rows with two tokens. The sums for three tokens would not fit AVX2's registers."""
    p, q, r, s = rows
    a = b = c = d = e = f = g = h = numba.float32(0)
    for i in range(size):
        a, b, c, d = a + p[i] * x[i], b + q[i] * x[i], c + r[i] * x[i], d + s[i] * x[i]
        e, f, g, h = e + p[i] * z[i], f + q[i] * z[i], g + r[i] * z[i], h + s[i] * z[i]
    return (a, b, c, d), (e, f, g, h)


@openmp.inlined
def _distant(weight: int, first: int, gap: int) -> Any:
    return (
        floats(weight, first),
        floats(weight, first + gap),
        floats(weight, first + 2 * gap),
        floats(weight, first + 3 * gap),
    )


@openmp.inlined
def _store(y: Any, step: int, sums: Any) -> None:
    y[0], y[step], y[2 * step], y[3 * step] = sums


@openmp.Compiled
def multiply(x: int, weight: int, y: int, tokens: int, height: int, size: int) -> None:
    """The compiled GEMV. Each thread takes a part of each quarter of the weight."""
    quarter = height // _ROWS
    for row in openmp.share(quarter):
        rows = _distant(weight, row * size, quarter * size)
        for token in range(0, tokens - 1, 2):
            pair = floats(x, token * size), floats(x, (token + 1) * size)
            first, second = _two_tokens(rows, pair[0], pair[1], size)
            _store(floats(y, token * height + row), quarter, first)
            _store(floats(y, (token + 1) * height + row), quarter, second)
        if tokens % 2:
            last = openmp.four_dots(rows, floats(x, (tokens - 1) * size), size)
            _store(floats(y, (tokens - 1) * height + row), quarter, last)


@openmp.Compiled
def _multiply_singly(inputs: int, weight: int, y: int, tokens: int, height: int, size: int) -> None:
    eighth = height // (2 * _ROWS)
    for row in openmp.share(eighth):
        p, q, r, s = _distant(weight, row * size, eighth * size)
        t, u, v, w = _distant(weight, (row + _ROWS * eighth) * size, eighth * size)
        for token in range(tokens):
            x = floats(inputs, token * size)
            a = b = c = d = e = f = g = h = numba.float32(0)
            for i in range(size):
                a, b, c, d = a + p[i] * x[i], b + q[i] * x[i], c + r[i] * x[i], d + s[i] * x[i]
                e, f, g, h = e + t[i] * x[i], f + u[i] * x[i], g + v[i] * x[i], h + w[i] * x[i]
            first = token * height + row
            _store(floats(y, first), eighth, (a, b, c, d))
            _store(floats(y, first + _ROWS * eighth), eighth, (e, f, g, h))
