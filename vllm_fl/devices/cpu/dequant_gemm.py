"""Quantized GEMM kernels. They dequantize in registers, so only the packed weight is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import FLOAT, FLOATS, FUSED, INT, INTS, LANES, LONG, TOKENS

INT8, INT4, FP8 = range(3)
BY_ROW, BY_GROUP, WITH_OFFSETS = range(3)

_ROWS = 4


class Kernels(NamedTuple):
    """The kernels of one scheme.

    Both take ``weight, scales, offsets, rows, columns, groups, output``.
    """

    multiply: Callable[..., None]
    """The GEMM. It also takes the inputs, and their number of tokens."""

    expand: Callable[..., None]
    """Writes the dequantized weight."""


def build(kind: int, scaling: int) -> Kernels:
    """Compile the kernels for a scheme.

    All but the weight is float32; groups are multiples of 16.
    """
    most = TOKENS

    def multiply(
        codes: int,
        scales: int,
        offsets: int,
        rows: int,
        columns: int,
        groups: int,
        y: int,
        x: int,
        tokens: int,
    ) -> None:
        """The GEMM. As in ``gemv``, each thread takes a part of each quarter of the weight."""
        weight = codes, scales, offsets, rows, columns, groups
        for row in openmp.share(-(-rows // _ROWS)):
            for token in range(0, tokens - most + 1, most):
                _tile(weight, y, x, row, token, kind, scaling, most)
            for token in range(tokens - tokens % most, tokens):
                _tile(weight, y, x, row, token, kind, scaling, 1)

    def expand(
        codes: int, scales: int, offsets: int, rows: int, columns: int, groups: int, y: int
    ) -> None:
        weight = codes, scales, offsets, rows, columns, groups
        for row in openmp.share(rows):
            _expand_row(weight, y, row, kind, scaling)

    constants = kind, scaling, most
    return Kernels(openmp.Compiled(multiply, *constants), openmp.Compiled(expand, *constants))


class _Weight:
    """Emits the LLVM code that reads and dequantizes a weight."""

    def __init__(self, builder: Any, weight: Any, kind: Any, scaling: Any) -> None:
        self._builder = builder
        self._kind, self._scaling = kind.literal_value, scaling.literal_value
        fields = cgutils.unpack_tuple(builder, weight)
        self._codes, self._scales, self._offsets, self.rows, self.columns, self._groups = fields

    def place(self, address: Any, row: Any, width: Any, column: Any, kind: Any, bits: int) -> Any:
        b = self._builder
        index = b.add(b.mul(row, width), column)
        skipped = b.mul(index, LONG(bits // 8)) if bits >= 8 else b.lshr(index, LONG(1))
        return b.inttoptr(b.add(address, skipped), kind.as_pointer())

    def factor(self, row: Any, group: Any, address: Any = None) -> Any:
        place = self.place(address or self._scales, row, self._groups, group, FLOAT, 32)
        return self._builder.load(place)

    def walk(self, rows: list[Any], scaled: bool, visit: Callable[[Any, list[Any]], None]) -> None:
        """Calls ``visit`` with each vector's first column, and its values in each of the rows."""
        b = self._builder
        size = b.udiv(self.columns, self._groups)
        with cgutils.for_range(b, self._groups) as group:
            scales = [_repeated(b, self.factor(row, group.index)) for row in rows]
            if self._scaling == WITH_OFFSETS:
                offsets = [_repeated(b, self.factor(r, group.index, self._offsets)) for r in rows]
                shifts = list(map(b.fmul, offsets, scales))
            with cgutils.for_range(b, b.udiv(size, LONG(LANES))) as step:
                column = b.add(b.mul(group.index, size), b.mul(step.index, LONG(LANES)))
                values = [self._decode(row, column) for row in rows]
                if scaled:
                    values = [b.fmul(*p, flags=FUSED) for p in zip(values, scales, strict=True)]
                if self._scaling == WITH_OFFSETS:
                    values = [b.fadd(*p, flags=FUSED) for p in zip(values, shifts, strict=True)]
                visit(column, values)

    def _decode(self, row: Any, column: Any) -> Any:
        b = self._builder

        def codes(kind: Any, count: int, bits: int) -> Any:
            vector = ir.VectorType(kind, count)
            return b.load(self.place(self._codes, row, self.columns, column, vector, bits), align=1)

        if self._kind == INT4:
            words = codes(INT, LANES // 8, 4)
            spread = b.shuffle_vector(words, words, INTS([lane // 8 for lane in range(LANES)]))
            topmost = b.shl(spread, INTS([28 - lane % 8 * 4 for lane in range(LANES)]))
            return b.sitofp(b.ashr(topmost, INTS(28)), FLOATS)
        signed = b.sext(codes(ir.IntType(8), LANES, 8), INTS)
        if self._kind == INT8:
            return b.sitofp(signed, FLOATS)
        # Never through a subnormal float32, which some processors multiply a hundred times slower.
        size = b.and_(signed, INTS(127))
        normal = b.add(b.shl(size, INTS(20)), INTS((127 - 7) << 23))
        small = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS(2.0**-9)), INTS)
        chosen = b.select(b.icmp_signed("<", size, INTS(8)), small, normal)
        return b.bitcast(b.or_(chosen, b.and_(signed, INTS(-(2**31)))), FLOATS)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(FLOATS(None), value, INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def _sum(builder: Any, vector: Any) -> Any:
    while half := vector.type.count // 2:
        picks = (ir.VectorType(INT, half)(list(range(at, at + half))) for at in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, INT(0))


@intrinsic(prefer_literal=True)
def _tile(
    _: Any, fields: Any, y: Any, x: Any, row: Any, token: Any, kind: Any, scaling: Any, count: Any
) -> Any:
    """Multiply one row of each quarter of the weight by ``count`` tokens."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        weight = _Weight(b, args[0], kind, scaling)
        y, x, first_row, first_token = args[1:5]
        quarter = b.udiv(b.add(weight.rows, LONG(_ROWS - 1)), LONG(_ROWS))
        rows = [b.add(first_row, b.mul(quarter, LONG(part))) for part in range(_ROWS)]
        # Past the end, this tile's first row is repeated.
        rows = [b.select(b.icmp_signed("<", each, weight.rows), each, first_row) for each in rows]
        tokens = [b.add(first_token, LONG(later)) for later in range(count.literal_value)]
        sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in rows] for _ in tokens]

        def add(column: Any, values: list[Any]) -> None:
            for token, totals in zip(tokens, sums, strict=True):
                inputs = b.load(weight.place(x, token, weight.columns, column, FLOATS, 32), align=4)
                for value, total in zip(values, totals, strict=True):
                    term = b.fmul(value, inputs, flags=FUSED)
                    b.store(b.fadd(b.load(total), term, flags=FUSED), total)

        scaled = scaling.literal_value != BY_ROW
        weight.walk(rows, scaled, add)
        for token, totals in zip(tokens, sums, strict=True):
            for row, total in zip(rows, totals, strict=True):
                found = _sum(b, b.load(total))
                found = found if scaled else b.fmul(found, weight.factor(row, LONG(0)))
                b.store(found, weight.place(y, token, weight.rows, row, FLOAT, 32))

    return numba.void(fields, y, x, numba.int64, numba.int64, kind, scaling, count), emit


@intrinsic(prefer_literal=True)
def _expand_row(_: Any, fields: Any, y: Any, row: Any, kind: Any, scaling: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        weight, output, row = _Weight(b, args[0], kind, scaling), args[1], args[2]

        def store(column: Any, values: list[Any]) -> None:
            place = weight.place(output, row, weight.columns, column, FLOATS, 32)
            b.store(values[0], place, align=4)

        weight.walk([row], True, store)

    return numba.void(fields, y, numba.int64, kind, scaling), emit
