"""A float32 product for a few tokens, compiled by numba for this processor.

Such a product waits for memory. Reading four distant rows of the weight at once keeps more of it in
flight than BLAS or oneDNN do, even on weights that were packed for them.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

ROWS = 4

# torch's own threads. numba's would be a second pool, and the two would spin against each other.
_OPENMP = ctypes.CDLL(torch._C.__file__)
_parallel = _OPENMP.GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
_thread, _threads = _OPENMP.omp_get_thread_num, _OPENMP.omp_get_num_threads
_thread.argtypes = _threads.argtypes = []

_Arguments = ctypes.c_int64 * 6
_ANY_ORDER = {"reassoc", "contract", "nsz"}  # lets the sums be vectorized


def product(x: torch.Tensor, weight: torch.Tensor, rows: int, size: int) -> torch.Tensor:
    """``x @ weight.T``. Both must be contiguous, and ``rows`` a multiple of ``ROWS``."""
    y = x.new_empty(*x.shape[:-1], rows)
    addresses = (x.data_ptr(), weight.data_ptr(), y.data_ptr())
    arguments = _Arguments(*addresses, x.numel() // size, rows, size)
    _parallel(_share.address, arguments, torch.get_num_threads(), 0)
    return y


@intrinsic
def _floats(typing_context: Any, address: Any, skipped: Any) -> Any:
    """The float32 values from ``skipped`` places after an address."""
    pointer = numba.types.CPointer(numba.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(pointer)), args[1:])

    return pointer(address, skipped), emit


@numba.njit(fastmath=_ANY_ORDER, inline="always")
def _one_token(rows: Any, x: Any, size: int) -> Any:
    p, q, r, s = rows
    a = b = c = d = np.float32(0)
    for i in range(size):
        a, b, c, d = a + p[i] * x[i], b + q[i] * x[i], c + r[i] * x[i], d + s[i] * x[i]
    return a, b, c, d


@numba.njit(fastmath=_ANY_ORDER, inline="always")
def _two_tokens(rows: Any, x: Any, z: Any, size: int) -> Any:
    """With three, the sums no longer fit AVX2's registers."""
    p, q, r, s = rows
    a = b = c = d = e = f = g = h = np.float32(0)
    for i in range(size):
        a, b, c, d = a + p[i] * x[i], b + q[i] * x[i], c + r[i] * x[i], d + s[i] * x[i]
        e, f, g, h = e + p[i] * z[i], f + q[i] * z[i], g + r[i] * z[i], h + s[i] * z[i]
    return (a, b, c, d), (e, f, g, h)


@numba.njit(inline="always")
def _store(y: Any, step: int, sums: Any) -> None:
    y[0], y[step], y[2 * step], y[3 * step] = sums


@numba.cfunc("void(CPointer(int64))", fastmath=_ANY_ORDER)
def _share(arguments: Any) -> None:
    """One thread's part of each quarter of the weight."""
    x, weight, y = arguments[0], arguments[1], arguments[2]
    tokens, height, size = arguments[3], arguments[4], arguments[5]
    quarter = height // ROWS
    for row in range(quarter * _thread() // _threads(), quarter * (_thread() + 1) // _threads()):
        rows = (
            _floats(weight, row * size),
            _floats(weight, (row + quarter) * size),
            _floats(weight, (row + 2 * quarter) * size),
            _floats(weight, (row + 3 * quarter) * size),
        )
        for token in range(0, tokens - 1, 2):
            pair = _floats(x, token * size), _floats(x, (token + 1) * size)
            first, second = _two_tokens(rows, pair[0], pair[1], size)
            _store(_floats(y, token * height + row), quarter, first)
            _store(_floats(y, (token + 1) * height + row), quarter, second)
        if tokens % 2:
            last = _one_token(rows, _floats(x, (tokens - 1) * size), size)
            _store(_floats(y, (tokens - 1) * height + row), quarter, last)
