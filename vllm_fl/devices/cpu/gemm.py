"""The tiled matmul kernel (GEMM), for many tokens.

BLAS and oneDNN rearrange the weight for each matmul, or want a packed float32 copy of it. Here the
tokens are rearranged instead, into panels that hold one column of several tokens side by side. A
few rows of the weight at a time are widened into a buffer that stays in the processor's cache, and
the next rows are prefetched while these are multiplied.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import FLOAT, FLOATS, FUSED, HAS_AVX512, INTS, LANES, LONG, floats
from vllm_fl.devices.cpu.weight_reader import Format, WeightReader

_ROWS = 12 if HAS_AVX512 else 6  # their sums fill three quarters of the vector registers
_COLUMNS = 1024
_STRIDE = _COLUMNS + 16  # rows that lie a power of two apart would evict each other
_PANEL = 2 * LANES
_BLOCK_TOKENS = int(os.environ.get("BT", 128))  # a block of panels fills half of a 1 MiB L2 cache
_LINE = 64


def build(dtype: torch.dtype, scaling: str) -> Callable[..., None]:
    """Compile the kernel for a weight's ``Format``. It takes the same arguments as the GEMV."""
    format = Format.of(dtype, scaling)
    widen = _widener(*format).address

    def multiply(*arguments: Any) -> None:
        *weight, bias, x, y, tokens = arguments
        columns = x.shape[-1]
        panels = x.new_empty(tokens + -tokens % _PANEL, columns)
        _pack(x, panels, tokens, columns, work=tokens * columns)
        _multiply(widen, format.bits, *weight, bias, panels, y, tokens)

    return multiply


def widen_all(weight: tuple[Any, ...], scaling: str, output: torch.Tensor) -> None:
    """Write a whole weight to a contiguous float32 tensor."""
    _widen_rows(_widener(*Format.of(weight[0].dtype, scaling)).address, *weight, output)


@openmp.Compiled
def _widen_rows(
    widen: int, values: int, scales: int, offsets: int, rows: int, columns: int, groups: int, y: int
) -> None:
    weight = values, scales, offsets, rows, columns, groups
    for row in openmp.share(rows):
        openmp.call(widen, (*weight, row, 1, 0, columns, y + 4 * row * columns, columns))


@cache
def _widener(dtype: str, scaling: str) -> openmp.Compiled:
    """Compile the function that writes a block of a weight as float32."""

    def widen(
        values: int,
        scales: int,
        offsets: int,
        rows: int,
        columns: int,
        groups: int,
        first_row: int,
        row_count: int,
        start: int,
        stop: int,
        output: int,
        stride: int,
    ) -> None:
        weight = values, scales, offsets, rows, columns, groups
        for row in range(row_count):
            place = floats(output, row * stride - start)
            _widen_row(weight, min(first_row + row, rows - 1), start, stop, place, dtype, scaling)

    return openmp.Compiled(widen, dtype, scaling)


@intrinsic(prefer_literal=True)
def _widen_row(
    _: Any, weight: Any, row: Any, start: Any, stop: Any, output: Any, dtype: Any, scaling: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader = WeightReader(b, args[0], Format(dtype.literal_value, scaling.literal_value))
        row, start, stop, output = args[1:5]

        def store(column: Any, values: list[Any]) -> None:
            place = b.bitcast(b.gep(output, [column]), FLOATS.as_pointer())
            b.store(reader.row_scaled(row, values[0]), place, align=4)

        reader.walk([row], start, stop, store)

    return numba.void(weight, row, start, stop, output, dtype, scaling), emit


@intrinsic(prefer_literal=True)
def _on_stack(_: Any, count: Any) -> Any:
    """Return the address of room for ``count`` values on this thread's stack."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        with b.goto_entry_block():
            room = b.alloca(ir.ArrayType(FLOAT, count.literal_value))
        room.align = _LINE
        return b.ptrtoint(room, LONG)

    return numba.int64(count), emit


def _vector_at(b: Any, start: Any, index: int, kind: Any = FLOATS) -> Any:
    return b.bitcast(b.gep(start, [LONG(index)]), kind.as_pointer())


def _transposed(b: Any, vectors: list[Any]) -> list[Any]:
    """Transpose a square of ``LANES`` vectors, by rounds of interleaving."""
    half = LANES // 2
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    picks = INTS(low), INTS([lane + half for lane in low])
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [b.shuffle_vector(*pair, pick) for pair in pairs for pick in picks]
    return vectors


@intrinsic
def _pack_square(_: Any, x: Any, columns: Any, last: Any, panel: Any) -> Any:
    """Transpose ``LANES`` columns of as many tokens. Tokens after ``last`` repeat that one."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        x, columns, last, panel = args
        tokens = (b.select(b.icmp_signed("<", LONG(n), last), LONG(n), last) for n in range(LANES))
        rows = [b.load(_vector_at(b, b.gep(x, [b.mul(n, columns)]), 0), align=4) for n in tokens]
        for column, vector in enumerate(_transposed(b, rows)):
            b.store(vector, _vector_at(b, panel, column * _PANEL), align=4)

    return numba.void(x, columns, last, panel), emit


@openmp.Compiled
def _pack(x: int, panels: int, tokens: int, columns: int) -> None:
    steps = columns // LANES
    for square in openmp.share(-(-tokens // LANES) * steps):
        token, column = square // steps * LANES, square % steps * LANES
        place = floats(
            panels, (token - token % _PANEL) * columns + column * _PANEL + token % _PANEL
        )
        _pack_square(floats(x, token * columns + column), columns, tokens - 1 - token, place)


@intrinsic(prefer_literal=True)
def _tile(_: Any, tile: Any, panel: Any, width: Any, sums: Any, ahead: Any, tokens: Any) -> Any:
    """Multiply a widened tile by a panel's first ``tokens``, into a vector of ``sums`` for each.

    ``ahead`` is what to prefetch: an address, the bytes in a row, and those for ``LANES`` columns.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        tile, panel, width, sums = args[:4]
        address, row_bytes, pace = cgutils.unpack_tuple(b, args[4])
        firsts = range(0, tokens.literal_value, LANES)
        totals = [
            [cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(_ROWS)] for _ in firsts
        ]
        with cgutils.for_range(b, width) as loop:
            column = b.gep(panel, [b.mul(loop.index, LONG(_PANEL))])
            inputs = [b.load(_vector_at(b, column, first), align=4) for first in firsts]
            values = b.gep(tile, [loop.index])
            for row in range(_ROWS):
                value = openmp.emit_splat(b, b.load(b.gep(values, [LONG(row * _STRIDE)])))
                for some, by_row in zip(inputs, totals, strict=True):
                    term = b.fmul(value, some, flags=FUSED)
                    b.store(b.fadd(b.load(by_row[row]), term, flags=FUSED), by_row[row])
            down = b.mul(b.urem(loop.index, LONG(LANES)), row_bytes)
            across = b.mul(b.udiv(loop.index, LONG(LANES)), pace)
            openmp.emit_prefetch(b, b.add(address, b.add(down, across)))
        for first, by_row in zip(firsts, totals, strict=True):
            square = [*map(b.load, by_row), *[FLOATS(None)] * (LANES - _ROWS)]
            for token, vector in enumerate(_transposed(b, square), first):
                b.store(vector, _vector_at(b, sums, token * LANES), align=4)

    return numba.void(tile, panel, width, sums, ahead, tokens), emit


@intrinsic
def _add(_: Any, output: Any, one: Any, other: Any) -> Any:
    """Add two runs of ``_ROWS`` values."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        output, *terms = (_vector_at(b, each, 0, ir.VectorType(FLOAT, _ROWS)) for each in args)
        b.store(b.fadd(*(b.load(term, align=4) for term in terms)), output, align=4)

    return numba.void(output, one, other), emit


_TILE_VALUES, _SUMS = _ROWS * _STRIDE, _PANEL * LANES


@openmp.Compiled
def _multiply(
    widen: int,
    bits: int,
    values: int,
    scales: int,
    offsets: int,
    rows: int,
    columns: int,
    groups: int,
    bias: int,
    panels: int,
    y: int,
    tokens: int,
) -> None:
    width = -(-columns // (LANES * -(-columns // _COLUMNS))) * LANES  # blocks of about equal size
    tile, sums, zeros = _on_stack(_TILE_VALUES), _on_stack(_SUMS), _on_stack(_ROWS)
    for each in range(_ROWS):
        floats(zeros, 0)[each] = 0
    weight, row_bytes = (values, scales, offsets, rows, columns, groups), columns * bits // 8
    for block in range(0, tokens, _BLOCK_TOKENS):
        count = -(-min(_BLOCK_TOKENS, tokens - block) // _PANEL)
        for start in range(0, columns, width):
            size = min(width, columns - start)
            for index in openmp.share(-(-rows // _ROWS)):
                row = index * _ROWS
                openmp.call(widen, (*weight, row, _ROWS, start, start + size, tile, _STRIDE))
                next_tile = values + (row + _ROWS) * row_bytes + start * bits // 8
                for panel in range(count):
                    first = block + panel * _PANEL
                    x = floats(panels, first * columns + start * _PANEL)
                    ahead = next_tile + panel * size * bits // (8 * count)
                    fetch = ahead, row_bytes, -(-LANES * bits // (8 * count))
                    if tokens - first > LANES:
                        _tile(floats(tile, 0), x, size, floats(sums, 0), fetch, _PANEL)
                    else:
                        _tile(floats(tile, 0), x, size, floats(sums, 0), fetch, LANES)
                    for token in range(min(_PANEL, tokens - first)):
                        output, new = (
                            floats(y, (first + token) * rows + row),
                            floats(sums, token * LANES),
                        )
                        old = output if start else floats(bias, row) if bias else floats(zeros, 0)
                        if row + _ROWS <= rows:
                            _add(output, old, new)
                        else:
                            for each in range(rows - row):
                                output[each] = old[each] + new[each]
