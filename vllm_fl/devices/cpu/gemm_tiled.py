"""The tiled GEMM kernel, for many tokens.

BLAS and oneDNN rearrange the weight for each matmul, or want a packed copy of it. Here the tokens
are rearranged instead, into panels that hold one feature of 16 tokens side by side. The weight is
read where it lies, and its next rows are fetched while these are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import FLOAT, INT, floats

# The sums of a short tile fill 12 of AVX2's 16 registers, and those of a tall one 12 of AVX-512's.
_SHORT, _TALL, _PANEL = 6, 12, 16
_HALF_PANEL = _PANEL // 2
# The size of a block of panels, which every weight row reuses: half of a small L2 cache.
_BLOCK_VALUES = 2**16

_BYTES = ir.IntType(8).as_pointer()


def build(rows: int, tile: int) -> Callable[..., Tensor] | None:
    """Return the kernel with tiles of 6 or 12 weight rows, or ``None`` for a smaller weight."""
    return partial(_matmul, _multiplier(tile)) if rows >= tile else None


def _matmul(
    multiply: Callable[..., None], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """``x @ weight.T + bias``. The first two must be contiguous."""
    rows, size = weight.shape
    tokens = x.numel() // size
    padded = tokens + -tokens % _PANEL
    panels, y = x.new_empty(padded, size), x.new_empty(padded, rows)
    _pack(x, panels, tokens, size, work=tokens * size)
    multiply(panels, weight, y, tokens, rows, size)
    y.resize_(*x.shape[:-1], rows)
    return y if bias is None else y.add_(bias)


def _tile(count: int, lanes: int) -> Any:
    """Build the intrinsic for a tile of ``count`` rows by ``lanes`` tokens.

    It is written in LLVM IR, since numba would not vectorize the loop this way.
    """
    vector = ir.VectorType(FLOAT, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel, weight, size, y, height, ahead, pace = args

        def at(start: Any, index: Any, stride: Any) -> Any:
            index = size.type(index) if isinstance(index, int) else index
            return builder.gep(start, [builder.mul(index, stride)])

        rows = [at(weight, row, size) for row in range(count)]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, size) as loop:
            feature = at(panel, loop.index, size.type(_PANEL))
            tokens = builder.load(builder.bitcast(feature, vector.as_pointer()), align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = _vector(builder, [builder.load(builder.gep(row, [loop.index]))] * lanes)
                term = builder.fmul(factor, tokens, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            openmp.emit_prefetch(builder, at(builder.bitcast(ahead, _BYTES), loop.index, pace))
        totals = [builder.load(total) for total in sums]
        for lane in range(lanes):
            found = _vector(builder, [builder.extract_element(t, INT(lane)) for t in totals])
            place = builder.bitcast(at(y, lane, height), found.type.as_pointer())
            builder.store(found, place, align=4)

    @intrinsic
    def tile(
        _: Any, panel: Any, weight: Any, size: Any, y: Any, height: Any, ahead: Any, pace: Any
    ) -> Any:
        return numba.void(panel, weight, size, y, height, ahead, pace), emit

    return tile


def _vector(builder: Any, values: list[Any]) -> Any:
    vector = ir.VectorType(FLOAT, len(values))(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT(lane))
    return vector


_short_tile, _half_tile = _tile(_SHORT, _PANEL), _tile(_SHORT, _HALF_PANEL)
_tall_tile = _tile(_TALL, _PANEL)


@openmp.Compiled
def _pack(x: int, panels: int, tokens: int, size: int) -> None:
    for panel in openmp.share(-(-tokens // _PANEL)):
        packed = floats(panels, panel * _PANEL * size)
        for feature in range(size):
            for lane in range(_PANEL):
                token = min(panel * _PANEL + lane, tokens - 1)
                packed[feature * _PANEL + lane] = floats(x, token * size)[feature]


@cache
def _multiplier(step: int) -> Callable[..., None]:
    def multiply(panels: int, weight: int, y: int, tokens: int, height: int, size: int) -> None:
        block = max(_BLOCK_VALUES // (size * _PANEL), 4) * _PANEL
        for first in range(0, tokens, block):
            count = -(-min(block, tokens - first) // _PANEL)
            pace = -(-4 * step // count)  # bytes of the next rows, for each feature
            for tile in openmp.share(-(-height // step)):
                row = min(tile * step, height - step)  # the last tile may repeat some rows
                rows = floats(weight, row * size)
                for panel in range(count):
                    token = first + panel * _PANEL
                    x, place = floats(panels, token * size), floats(y, token * height + row)
                    ahead = floats(weight, (row + step) * size + panel * pace * size // 4)
                    if step == _TALL:
                        _tall_tile(x, rows, size, place, height, ahead, pace)
                    elif tokens - token > _HALF_PANEL:
                        _short_tile(x, rows, size, place, height, ahead, pace)
                    else:
                        _half_tile(x, rows, size, place, height, ahead, pace)

    return openmp.Compiled(multiply, step)
