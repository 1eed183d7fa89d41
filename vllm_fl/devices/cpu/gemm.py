"""The tiled matmul kernel (GEMM), for many tokens.

BLAS and oneDNN rearrange the weight for each matmul, or want a packed float32 copy of it. Here the
tokens are rearranged instead, into panels of ``LANES`` tokens. A few rows of the weight at a time
are widened into a buffer that stays in the cache, and the next rows are prefetched meanwhile.

A panel's vectors hold two columns of half its tokens each. So one load of two weights serves two
multiplications; with one column in a vector, the loads would be the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import (
    FLOAT,
    FLOATS,
    FUSED,
    HAS_AVX512,
    INTS,
    LANES,
    LONG,
    floats,
    on_stack,
    vector_at,
)
from vllm_fl.devices.cpu.weight_reader import BITS, WeightReader, name_of

_CHUNKS = 8  # for each thread
_ROWS = 12 if HAS_AVX512 else 6  # their sums fill three quarters of the vector registers
_COLUMNS = 1024
_STRIDE = _COLUMNS + 16  # rows that lie a power of two apart would evict each other
_BLOCK_TOKENS = 128  # a block of panels fills half of a 1 MiB L2 cache


def build(dtype: torch.dtype, group_size: int, has_offsets: bool) -> Callable[..., None]:
    """Compile the kernel for a weight's format. It takes the same arguments as the GEMV."""
    widen, bits = _widener(dtype, group_size, has_offsets).address, BITS[name_of(dtype)]

    def multiply(*arguments: Any) -> None:
        *weight, bias, x, y, tokens = arguments
        columns = x.shape[-1]
        panels = x.new_empty(tokens + -tokens % LANES, columns)
        _pack(x, panels, tokens, columns, work=tokens * columns)
        _multiply(widen, bits, *weight, bias, panels, y, tokens)

    return multiply


def widen_all(weight: tuple[Any, ...], group_size: int, output: torch.Tensor) -> None:
    """Write a whole weight to a contiguous float32 tensor."""
    values, _, offsets, *_ = weight
    _widen_rows(_widener(values.dtype, group_size, offsets is not None).address, *weight, output)


@openmp.Compiled
def _widen_rows(
    widen: int, values: int, scales: int, offsets: int, rows: int, columns: int, output: int
) -> None:
    weight = values, scales, offsets, rows, columns
    for row in openmp.share(rows):
        openmp.call(widen, (*weight, row, 1, 0, columns, output + 4 * row * columns))


@cache
def _widener(dtype: torch.dtype, group_size: int, has_offsets: bool) -> openmp.Compiled:
    """Compile the function that writes some rows and columns of a weight as a float32 tile."""
    name = name_of(dtype)

    def widen(
        values: int,
        scales: int,
        offsets: int,
        rows: int,
        columns: int,
        first_row: int,
        row_count: int,
        start: int,
        stop: int,
        tile: int,
    ) -> None:
        weight = values, scales, offsets, rows, columns
        for index in range(row_count):
            row, output = min(first_row + index, rows - 1), floats(tile, index * _STRIDE - start)
            _widen_row(weight, row, (start, stop), output, name, group_size, has_offsets)

    return openmp.Compiled(widen, name, group_size, has_offsets)


@intrinsic(prefer_literal=True)
def _widen_row(
    _: Any, weight: Any, row: Any, span: Any, output: Any, dtype: Any, group: Any, offsets: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader = WeightReader(b, args[0], dtype, group, offsets)
        row, (start, stop), output = args[1], cgutils.unpack_tuple(b, args[2]), args[3]
        scale = reader.row_scale(row)
        with cgutils.for_range_slice(b, start, stop, LONG(LANES)) as (column, _):
            values = b.fmul(reader.load(row, column), openmp.emit_splat(b, scale))
            b.store(values, vector_at(b, b.gep(output, [column]), 0), align=4)

    return numba.void(weight, row, span, output, dtype, group, offsets), emit


def _interleaved(b: Any, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Return two vectors for each pair, in which the pair's lanes alternate."""
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    picks = INTS(low), INTS([lane + LANES // 2 for lane in low])
    return [b.shuffle_vector(*pair, pick) for pair in pairs for pick in picks]


def _transposed(b: Any, vectors: list[Any]) -> list[Any]:
    """Transpose a square of ``LANES`` vectors."""
    half = LANES // 2
    for _ in range(half.bit_length()):
        vectors = _interleaved(b, zip(vectors[:half], vectors[half:], strict=True))
    return vectors


@intrinsic
def _pack_square(_: Any, x: Any, columns: Any, last: Any, panel: Any) -> Any:
    """Pack ``LANES`` columns of as many tokens. Tokens after ``last`` repeat that one."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        x, columns, last, panel = args
        tokens = (b.select(b.icmp_signed("<", LONG(n), last), LONG(n), last) for n in range(LANES))
        rows = [b.load(vector_at(b, b.gep(x, [b.mul(n, columns)]), 0), align=4) for n in tokens]
        square = _transposed(b, rows)
        pairs = zip(square[::2], square[1::2], strict=True)
        for index, vector in enumerate(_interleaved(b, pairs)):
            b.store(vector, vector_at(b, panel, index * LANES), align=4)

    return numba.void(x, columns, last, panel), emit


@openmp.Compiled
def _pack(x: int, panels: int, tokens: int, columns: int) -> None:
    steps = columns // LANES
    for square in openmp.share(-(-tokens // LANES) * steps):
        token, column = square // steps * LANES, square % steps * LANES
        panel = floats(panels, token * columns + column * LANES)
        _pack_square(floats(x, token * columns + column), columns, tokens - 1 - token, panel)


@intrinsic
def _tile(_: Any, tile: Any, panel: Any, width: Any, sums: Any, ahead: Any) -> Any:
    """Multiply a widened tile by a panel, into a vector of ``sums`` for each token.

    ``ahead`` is what to prefetch: an address, the bytes in a row, and the step along the rows.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        tile, panel, width, sums = args[:4]
        address, row_bytes, pace = cgutils.unpack_tuple(b, args[4])
        totals = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in "ab"] for _ in range(_ROWS)]
        with cgutils.for_range(b, b.udiv(width, LONG(2))) as loop:
            column = b.mul(loop.index, LONG(2))
            start, values = b.gep(panel, [b.mul(column, LONG(LANES))]), b.gep(tile, [column])
            inputs = [b.load(vector_at(b, start, first), align=4) for first in (0, LANES)]
            for row, halves in enumerate(totals):
                pair = b.load(vector_at(b, values, row * _STRIDE, ir.DoubleType()), align=4)
                pairs = b.bitcast(openmp.emit_splat(b, pair, LANES // 2), FLOATS)
                for some, total in zip(inputs, halves, strict=True):
                    term = b.fmul(pairs, some, flags=FUSED)
                    b.store(b.fadd(b.load(total), term, flags=FUSED), total)
            down = b.mul(b.urem(loop.index, LONG(LANES)), row_bytes)
            across = b.mul(b.udiv(loop.index, LONG(LANES)), pace)
            for more in (LONG(0), b.lshr(pace, LONG(1))):  # a step may span two cache lines
                openmp.emit_prefetch(b, b.add(b.add(address, more), b.add(down, across)))
        picks = [INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1)]
        square = [FLOATS(None)] * LANES
        for row, halves in enumerate(totals):
            square[row] = b.fadd(*(b.shuffle_vector(*map(b.load, halves), pick) for pick in picks))
        for token, vector in enumerate(_transposed(b, square)):
            b.store(vector, vector_at(b, sums, token * LANES), align=4)

    return numba.void(tile, panel, width, sums, ahead), emit


@intrinsic
def _add(_: Any, output: Any, one: Any, other: Any) -> Any:
    """Add two runs of ``_ROWS`` values."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        output, *terms = (vector_at(b, each, 0, ir.VectorType(FLOAT, _ROWS)) for each in args)
        b.store(b.fadd(*(b.load(term, align=4) for term in terms)), output, align=4)

    return numba.void(output, one, other), emit


@openmp.inlined
def _store(output: Any, old: Any, new: Any, count: int) -> None:
    """Write ``old + new`` for a token's first ``count`` rows, or for a whole tile's."""
    if count >= _ROWS:
        _add(output, old, new)
    else:
        for row in range(count):
            output[row] = old[row] + new[row]


_TILE_VALUES, _SUMS = _ROWS * _STRIDE, LANES * LANES


@openmp.Compiled
def _multiply(
    widen: int,
    bits: int,
    values: int,
    scales: int,
    offsets: int,
    rows: int,
    columns: int,
    bias: int,
    panels: int,
    y: int,
    tokens: int,
) -> None:
    tile, sums, zeros = on_stack(_TILE_VALUES), on_stack(_SUMS), floats(on_stack(_ROWS), 0)
    for each in range(_ROWS):
        zeros[each] = 0
    weight, row_bytes = (values, scales, offsets, rows, columns), columns * bits // 8
    width = -(-columns // (LANES * -(-columns // _COLUMNS))) * LANES  # blocks of about equal size
    for block in range(0, tokens, _BLOCK_TOKENS):
        count = -(-min(_BLOCK_TOKENS, tokens - block) // LANES)
        pace = -(-2 * LANES * bits // (8 * count))  # each panel prefetches its share of a tile
        for start in range(0, columns, width):
            size = min(width, columns - start)
            chunk = openmp.first_chunk(-(-rows // _ROWS), _CHUNKS)
            while len(chunk):
                for index in chunk:
                    row = index * _ROWS
                    openmp.call(widen, (*weight, row, _ROWS, start, start + size, tile))
                    next_tile = values + (row + _ROWS) * row_bytes + start * bits // 8
                    for panel in range(count):
                        first = block + panel * LANES
                        x = floats(panels, first * columns + start * LANES)
                        ahead = next_tile + panel * size * bits // (8 * count), row_bytes, pace
                        _tile(floats(tile, 0), x, size, floats(sums, 0), ahead)
                        for token in range(min(LANES, tokens - first)):
                            output = floats(y, (first + token) * rows + row)
                            old = output if start else floats(bias, row) if bias else zeros
                            _store(output, old, floats(sums, token * LANES), rows - row)
                chunk = openmp.next_chunk()
