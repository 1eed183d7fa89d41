"""The tiled matmul kernel (GEMM), for many tokens.

BLAS and oneDNN rearrange the weight for each matmul, or want a packed float32 copy of it. Here the
tokens are rearranged instead, into panels of ``LANES`` tokens. A tile of the weight is widened
into a buffer while the first panel is multiplied by it, and the other panels find it there.

A panel's vectors hold two columns of half its tokens each. So one load of two weights serves two
multiplications; with one column in a vector, the loads would be the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import FLOAT, FLOATS, INTS, LANES, LONG, floats, vector_at
from vllm_fl.devices.cpu.weight_reader import WeightReader, name_of

_ROWS = 12 if openmp.HAS_AVX512 else 6  # their sums fill three quarters of the vector registers
_COLUMNS = 1024
_STRIDE = _COLUMNS + 16  # rows that lie a power of two apart would evict each other
_BLOCK_TOKENS = 128  # a block of panels fills half of a 1 MiB L2 cache
_CHUNKS = 8  # for each thread


def build(dtype: torch.dtype, group_size: int, has_offsets: bool) -> Callable[..., None]:
    """Compile the kernel for a weight's format. It takes the same arguments as the GEMV."""
    name = name_of(dtype)

    def first_panel(
        values: int,
        scales: int,
        offsets: int,
        rows: int,
        columns: int,
        row: int,
        start: int,
        tile: int,
        panel: int,
        width: int,
        sums: int,
    ) -> None:
        weight = values, scales, offsets, rows, columns
        buffers = floats(tile, 0), floats(panel, 0), floats(sums, 0)
        _widening_tile(weight, (row, start, width), buffers, name, group_size, has_offsets)

    compiled = openmp.Compiled(first_panel, name, group_size, has_offsets)

    def multiply(*arguments: Any) -> None:
        *weight, bias, x, y, tokens = arguments
        columns = x.shape[-1]
        panels = x.new_empty(tokens + -tokens % LANES, columns)
        _pack(x, panels, tokens, columns, work=tokens * columns)
        _multiply(compiled.address, *weight, bias, panels, y, tokens)

    return multiply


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
        tokens = (openmp.emit_min(b, LONG(n), last) for n in range(LANES))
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


def _emit_tile(b: Any, buffers: Any, width: Any, before_step: Callable[[Any], None]) -> None:
    """Emit a widened tile times a panel. ``buffers`` are those two, and a vector for each token.

    ``before_step`` is called with the first of each ``LANES`` columns.
    """
    tile, panel, sums = cgutils.unpack_tuple(b, buffers)
    totals = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(2)] for _ in range(_ROWS)]
    with cgutils.for_range_slice(b, LONG(0), width, LONG(LANES)) as (step, _):
        before_step(step)
        with cgutils.for_range(b, LONG(LANES // 2)) as loop:
            column = b.add(step, b.mul(loop.index, LONG(2)))
            start, values = b.gep(panel, [b.mul(column, LONG(LANES))]), b.gep(tile, [column])
            inputs = [b.load(vector_at(b, start, first), align=4) for first in (0, LANES)]
            for row, halves in enumerate(totals):
                pair = b.load(vector_at(b, values, row * _STRIDE, ir.DoubleType()), align=4)
                pairs = b.bitcast(openmp.emit_splat(b, pair, LANES // 2), FLOATS)
                for some, total in zip(inputs, halves, strict=True):
                    openmp.emit_fma(b, total, pairs, some)
    picks = [INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1)]
    square = [FLOATS(None)] * LANES
    for row, halves in enumerate(totals):
        square[row] = b.fadd(*(b.shuffle_vector(*map(b.load, halves), pick) for pick in picks))
    for token, vector in enumerate(_transposed(b, square)):
        b.store(vector, vector_at(b, sums, token * LANES), align=4)


@intrinsic
def _tile(_: Any, buffers: Any, width: Any) -> Any:
    """Multiply a tile that has been widened by a panel."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        _emit_tile(b, args[0], args[1], lambda step: None)

    return numba.void(buffers, width), emit


@intrinsic(prefer_literal=True)
def _widening_tile(
    _: Any, weight: Any, place: Any, buffers: Any, dtype: Any, group: Any, offsets: Any
) -> Any:
    """The same, while it widens the tile one step ahead and prefetches the next tile."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader = WeightReader(b, args[0], dtype, group, offsets)
        (first, start, width), tile = cgutils.unpack_tuple(b, args[1]), b.extract_value(args[2], 0)
        last_row, last_step = b.sub(reader.rows, LONG(1)), b.sub(width, LONG(LANES))
        rows = [openmp.emit_min(b, b.add(first, LONG(n)), last_row) for n in range(_ROWS)]

        def widen(step: Any) -> None:
            column, output = b.add(start, step), b.gep(tile, [step])
            for index, row in enumerate(rows):
                values = reader.load_scaled(row, column)
                b.store(values, vector_at(b, output, index * _STRIDE), align=4)
                openmp.emit_prefetch(b, reader.address(b.add(row, LONG(_ROWS)), column))

        widen(LONG(0))
        _emit_tile(
            b,
            args[2],
            width,
            lambda step: widen(openmp.emit_min(b, b.add(step, LONG(LANES)), last_step)),
        )

    return numba.void(weight, place, buffers, dtype, group, offsets), emit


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
    first_panel: int,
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
    tile, sums = openmp.on_stack(_TILE_VALUES), openmp.on_stack(_SUMS)
    weight, zeros = (values, scales, offsets, rows, columns), floats(openmp.on_stack(_ROWS), 0)
    for each in range(_ROWS):
        zeros[each] = 0
    most = -(-columns // (LANES * -(-columns // _COLUMNS))) * LANES  # blocks of about equal width
    for block in range(0, tokens, _BLOCK_TOKENS):
        for start in range(0, columns, most):
            width = min(most, columns - start)
            chunk = openmp.first_chunk(-(-rows // _ROWS), _CHUNKS)
            while len(chunk):
                for row in range(chunk.start * _ROWS, chunk.stop * _ROWS, _ROWS):
                    for first in range(block, min(block + _BLOCK_TOKENS, tokens), LANES):
                        panel = panels + 4 * (first * columns + start * LANES)
                        if first == block:
                            openmp.call(
                                first_panel, (*weight, row, start, tile, panel, width, sums)
                            )
                        else:
                            _tile((floats(tile, 0), floats(panel, 0), floats(sums, 0)), width)
                        for token in range(min(LANES, tokens - first)):
                            output = floats(y, (first + token) * rows + row)
                            old = output if start else floats(bias, row) if bias else zeros
                            _store(output, old, floats(sums, token * LANES), rows - row)
                chunk = openmp.next_chunk()
