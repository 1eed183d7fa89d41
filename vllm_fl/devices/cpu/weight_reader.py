"""The LLVM code with which the matmul kernels read a weight as float32, whatever its dtype.

A kernel gets a weight as six integers: the addresses of its values, scales and offsets, and its
numbers of rows, columns and groups. ``vllm_fl.ops.quantization`` describes the quantized forms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from vllm_fl.devices.cpu.openmp import FLOAT, FLOATS, FUSED, INT, INTS, LANES, LONG, emit_splat

_BITS = dict(float32=32, bfloat16=16, float16=16, int8=8, uint8=8, int32=4)


class Format(NamedTuple):
    """How a weight is stored. The kernels are compiled for each."""

    dtype: str
    scaling: str
    """``none``, ``row``, ``group``, or ``offset`` for groups with offsets."""

    @classmethod
    def of(cls, dtype: torch.dtype, scaling: str) -> Format:
        return cls(str(dtype).removeprefix("torch."), scaling)

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]


class WeightReader:
    """Emits the code that loads vectors of a weight, and widens or dequantizes them."""

    def __init__(self, builder: Any, weight: Any, format: Format) -> None:
        self._builder, self._format = builder, format
        fields = cgutils.unpack_tuple(builder, weight)
        self._values, self._scales, self._offsets, self.rows, self.columns, self._groups = fields

    def address(self, row: Any, column: Any) -> Any:
        """The address of a value, as an integer."""
        b = self._builder
        start = b.add(self._values, b.mul(row, self._bytes(self.columns)))
        return b.add(start, self._bytes(column))

    def walk(
        self, rows: list[Any], start: Any, stop: Any, visit: Callable[[Any, list[Any]], None]
    ) -> None:
        """Call ``visit`` with each vector's first column, and with its values in each row.

        A scale for the whole row is left to ``row_scaled``.
        """
        b, scaling = self._builder, self._format.scaling
        if scaling in ("none", "row"):
            with cgutils.for_range_slice(b, start, stop, LONG(LANES)) as (column, _):
                visit(column, [self._load(row, column) for row in rows])
            return
        size = b.udiv(self.columns, self._groups)
        last = b.udiv(b.sub(stop, LONG(1)), size)
        with cgutils.for_range(b, b.add(last, LONG(1)), b.udiv(start, size)) as group:
            scales = [emit_splat(b, self._factor(self._scales, row, group.index)) for row in rows]
            shifts: list[Any] = [None] * len(rows)
            if scaling == "offset":
                offsets = (self._factor(self._offsets, row, group.index) for row in rows)
                shifts = [b.fmul(emit_splat(b, o), s) for o, s in zip(offsets, scales, strict=True)]
            first = b.mul(group.index, size)
            end = b.add(first, size)
            first = b.select(b.icmp_unsigned("<", first, start), start, first)
            end = b.select(b.icmp_unsigned("<", end, stop), end, stop)
            with cgutils.for_range_slice(b, first, end, LONG(LANES)) as (column, _):
                factors = zip(rows, scales, shifts, strict=True)
                visit(column, [self._dequantize(column, *each) for each in factors])

    def row_scaled(self, row: Any, value: Any) -> Any:
        """Multiply a number or a vector by the scale of a whole row, if the weight has those."""
        if self._format.scaling != "row":
            return value
        b, scale = self._builder, self._factor(self._scales, row, LONG(0))
        return b.fmul(value, scale if value.type == FLOAT else emit_splat(b, scale))

    def _bytes(self, count: Any) -> Any:
        b, bits = self._builder, self._format.bits
        return b.mul(count, LONG(bits // 8)) if bits >= 8 else b.lshr(count, LONG(1))

    def _factor(self, address: Any, row: Any, group: Any) -> Any:
        b = self._builder
        index = b.add(b.mul(row, self._groups), group)
        return b.load(b.gep(b.inttoptr(address, FLOAT.as_pointer()), [index]))

    def _dequantize(self, column: Any, row: Any, scale: Any, shift: Any) -> Any:
        b = self._builder
        values = b.fmul(self._load(row, column), scale, flags=FUSED)
        return values if shift is None else b.fadd(values, shift, flags=FUSED)

    def _load(self, row: Any, column: Any) -> Any:
        b = self._builder

        def load(kind: Any, count: int = LANES) -> Any:
            pointer = ir.VectorType(kind, count).as_pointer()
            return b.load(b.inttoptr(self.address(row, column), pointer), align=1)

        match self._format.dtype:
            case "float32":
                return load(FLOAT)
            case "float16":
                return b.fpext(load(ir.HalfType()), FLOATS)
            case "bfloat16":  # the upper half of a float32
                return b.bitcast(b.shl(b.zext(load(ir.IntType(16)), INTS), INTS(16)), FLOATS)
            case "int8":
                return b.sitofp(b.sext(load(ir.IntType(8)), INTS), FLOATS)
            case "int32":
                words = load(INT, LANES // 8)
                spread = b.shuffle_vector(words, words, INTS([lane // 8 for lane in range(LANES)]))
                topmost = b.shl(spread, INTS([28 - lane % 8 * 4 for lane in range(LANES)]))
                return b.sitofp(b.ashr(topmost, INTS(28)), FLOATS)
        return _from_fp8(b, b.sext(load(ir.IntType(8)), INTS))


def _from_fp8(b: Any, signed: Any) -> Any:
    """Widen FP8, never through a subnormal float32: some processors are very slow with those."""
    size = b.and_(signed, INTS(127))
    normal = b.add(b.shl(size, INTS(20)), INTS((127 - 7) << 23))
    small = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS(2.0**-9)), INTS)
    chosen = b.select(b.icmp_signed("<", size, INTS(8)), small, normal)
    return b.bitcast(b.or_(chosen, b.and_(signed, INTS(-(2**31)))), FLOATS)
