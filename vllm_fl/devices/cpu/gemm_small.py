"""The GEMM kernel for a small batch, whose arithmetic takes about as long as reading the weight.

A tile is four distant rows by a few tokens. The next rows are prefetched meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from vllm_fl.devices.cpu import gemv, openmp
from vllm_fl.devices.cpu.openmp import FLOATS, FUSED, INT, INTS, LANES, TOKENS, floats

_ROWS, _AHEAD = 4, 2


def build(rows: int, columns: int) -> Callable[..., Tensor] | None:
    """Return the kernel, or ``None`` if its tiles do not divide the weight."""
    return None if rows % _ROWS or columns % LANES else _matmul


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_few = x.numel() < TOKENS * weight.shape[1]
    return gemv.matmul(gemv.multiply if is_few else _multiply, x, weight, bias)


@intrinsic
def _tile(
    _: Any, weight: Any, x: Any, y: Any, height: Any, size: Any, ahead: Any, pace: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        weight, x, y, height, size, ahead, pace = args
        long, quarter = size.type, b.udiv(height, size.type(_ROWS))

        def spaced(start: Any, count: int, gap: Any) -> list[Any]:
            return [b.gep(start, [b.mul(gap, long(n))]) for n in range(count)]

        def vector(start: Any, index: Any) -> Any:
            place = b.gep(start, [b.mul(index, long(LANES))])
            return b.load(b.bitcast(place, FLOATS.as_pointer()), align=4)

        rows, tokens = spaced(weight, _ROWS, b.mul(quarter, size)), spaced(x, TOKENS, size)
        sums = [cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(LANES)]
        with cgutils.for_range(b, b.udiv(size, long(LANES))) as loop:
            inputs, values = ([vector(at, loop.index) for at in each] for each in (tokens, rows))
            terms = (b.fmul(one, other, flags=FUSED) for one in inputs for other in values)
            for total, term in zip(sums, terms, strict=True):
                b.store(b.fadd(b.load(total), term, flags=FUSED), total)
            for row in rows:
                openmp.emit_prefetch(b, b.gep(row, [b.add(ahead, b.mul(loop.index, pace))]))
        totals = _totals(b, [b.load(total) for total in sums])
        places = (at for row in spaced(y, TOKENS, height) for at in spaced(row, _ROWS, quarter))
        for lane, place in enumerate(places):
            b.store(b.extract_element(totals, INT(lane)), place)

    return numba.void(weight, x, y, height, size, ahead, pace), emit


def _totals(b: Any, vectors: list[Any]) -> Any:
    """Sum each vector into a lane of one result. Each round folds two vectors into one."""
    while (width := len(vectors)) > 1:
        low = [lane for lane in range(2 * LANES) if lane % width < width // 2]
        halves = INTS(low), INTS([lane + width // 2 for lane in low])
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.fadd(*(b.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
    return vectors[0]


def _kernel(inputs: int, weight: int, outputs: int, tokens: int, height: int, size: int) -> None:
    turns = -(-tokens // TOKENS)
    for row in openmp.share(height // _ROWS):
        for turn in range(turns):
            token = min(turn * TOKENS, tokens - TOKENS)  # the last tile may repeat some
            x, y = floats(inputs, token * size), floats(outputs, token * height + row)
            ahead, pace = _AHEAD * size + turn * size // turns, -(-LANES // turns)
            _tile(floats(weight, row * size), x, y, height, size, ahead, pace)


_multiply = openmp.Compiled(_kernel, LANES)
