"""The matmul kernel for a few tokens (GEMV). It widens the weight in registers.

It is bound by memory. So it reads four distant rows at once, and prefetches what follows each,
which keeps more loads in flight than BLAS or oneDNN do.
"""

from __future__ import annotations

from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import (
    FLOAT,
    FLOATS,
    HAS_AVX512,
    INT,
    INTS,
    LANES,
    LONG,
    floats,
)
from vllm_fl.devices.cpu.weight_reader import WeightReader, name_of

_CHUNKS = 4  # for each thread; more would cut the streams too short
_ROWS = 4
_TOKENS = 4 if HAS_AVX512 else 2  # their sums fill half of the vector registers
_PREFETCH_BYTES = 2048


def build(dtype: torch.dtype, group_size: int, has_offsets: bool) -> openmp.Compiled:
    """Compile the kernel for a weight's format."""
    name = name_of(dtype)

    def multiply(
        values: int,
        scales: int,
        offsets: int,
        rows: int,
        columns: int,
        bias: int,
        x: int,
        y: int,
        tokens: int,
    ) -> None:
        weight, quarter = (values, scales, offsets, rows, columns), -(-rows // _ROWS)
        chunk = openmp.first_chunk(quarter, _CHUNKS)
        while len(chunk):
            for row in chunk:
                for token in range(0, tokens, _TOKENS):
                    place = x, y, row, token, tokens
                    if token == tokens - 1:
                        _tile(weight, place, 1, name, group_size, has_offsets)
                    else:
                        _tile(weight, place, _TOKENS, name, group_size, has_offsets)
                for token in range(tokens if bias else 0):
                    for each in range(row, rows, quarter):
                        floats(y, token * rows)[each] += floats(bias, 0)[each]
            chunk = openmp.next_chunk()

    return openmp.Compiled(multiply, name, group_size, has_offsets)


@intrinsic(prefer_literal=True)
def _tile(_: Any, weight: Any, place: Any, count: Any, dtype: Any, group: Any, offsets: Any) -> Any:
    """Multiply one row of each quarter of the weight by ``count`` tokens."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader = WeightReader(b, args[0], dtype, group, offsets)
        x, y, row, token, tokens = cgutils.unpack_tuple(b, args[1])

        def spaced(first: Any, gap: Any, count: int, end: Any) -> list[Any]:
            """Return ``count`` indices. Those past the end repeat the first."""
            indices = (b.add(first, b.mul(gap, LONG(n))) for n in range(count))
            return [b.select(b.icmp_signed("<", each, end), each, first) for each in indices]

        def at(address: Any, token: Any, width: Any, column: Any) -> Any:
            start = b.inttoptr(address, FLOAT.as_pointer())
            return b.gep(start, [b.add(b.mul(token, width), column)])

        quarter = b.udiv(b.add(reader.rows, LONG(_ROWS - 1)), LONG(_ROWS))
        rows = spaced(row, quarter, _ROWS, reader.rows)
        some = spaced(token, LONG(1), count.literal_value, tokens)
        sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in rows] for _ in some]
        with cgutils.for_range_slice(b, LONG(0), reader.columns, LONG(LANES)) as (column, _):
            values = [reader.load(row, column) for row in rows]
            for row in rows:
                openmp.emit_prefetch(b, b.add(reader.address(row, column), LONG(_PREFETCH_BYTES)))
            for token, totals in zip(some, sums, strict=True):
                start = openmp.vector_at(b, at(x, token, reader.columns, column), 0)
                inputs = b.load(start, align=4)
                for value, total in zip(values, totals, strict=True):
                    openmp.emit_fma(b, total, value, inputs)
        found = _sum_each(b, [b.load(total) for totals in sums for total in totals])
        for (token, row), total in zip(((t, r) for t in some for r in rows), found, strict=True):
            b.store(b.fmul(total, reader.row_scale(row)), at(y, token, reader.rows, row))

    return numba.void(weight, place, count, dtype, group, offsets), emit


def _sum_each(b: Any, vectors: list[Any]) -> list[Any]:
    """Return each vector's sum. Every round halves the terms, and folds two vectors into one."""
    count, width = len(vectors), LANES
    while width > 1:
        low = [lane for lane in range(2 * LANES) if lane % width < width // 2]
        halves = INTS(low), INTS([lane + width // 2 for lane in low])
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [b.fadd(*(b.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
        width //= 2
    return [b.extract_element(vectors[n // LANES], INT(n % LANES)) for n in range(count)]
