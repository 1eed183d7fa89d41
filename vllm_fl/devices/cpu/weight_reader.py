"""The LLVM code with which the matmul kernels read a weight as float32, whatever its dtype.

A kernel gets a weight as five integers: the addresses of its values, scales and offsets, and its
numbers of rows and columns. It is compiled for the weight's format: the dtype, the columns in a
group (0 for no scales, or one for each row), and whether there are offsets.
``vllm_fl.ops.quantization`` describes the quantized forms.
"""

from __future__ import annotations

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from vllm_fl.devices.cpu.openmp import FLOAT, FLOATS, INT, INTS, LANES, LONG, emit_splat

_BITS = dict(float32=32, bfloat16=16, float16=16, int8=8, uint8=8, int32=4, int16=4)
"""The bits of one value, by the name of the weight's dtype."""


def name_of(dtype: torch.dtype) -> str:
    """Return a dtype's name, which numba can take as a constant."""
    return str(dtype).removeprefix("torch.")


class WeightReader:
    """Emits the code that loads vectors of a weight, and widens or dequantizes them."""

    def __init__(self, builder: Any, weight: Any, *format: Any) -> None:
        """``format`` is given as numba's literal types."""
        self._builder = builder
        self._dtype, self._group_size, self._has_offsets = (each.literal_value for each in format)
        fields = cgutils.unpack_tuple(builder, weight)
        self._values, self._scales, self._offsets, self.rows, self.columns = fields

    def address(self, row: Any, column: Any) -> Any:
        """The address of a value, as an integer."""
        b = self._builder
        start = b.add(self._values, b.mul(row, self._bytes(self.columns)))
        return b.add(start, self._bytes(column))

    def load(self, row: Any, column: Any) -> Any:
        """A vector of the weight's values, which still lack their ``row_scale``."""
        b, values = self._builder, self._load(row, column)
        if not self._group_size:
            return values
        size = LONG(self._group_size)
        group = b.add(b.mul(row, b.udiv(self.columns, size)), b.udiv(column, size))
        if self._has_offsets:
            values = b.fadd(values, emit_splat(b, self._number(self._offsets, group)))
        return b.fmul(values, emit_splat(b, self._number(self._scales, group)))

    def load_scaled(self, row: Any, column: Any) -> Any:
        """A vector of the plain weight."""
        b = self._builder
        return b.fmul(self.load(row, column), emit_splat(b, self.row_scale(row)))

    def row_scale(self, row: Any) -> Any:
        """The scale of a whole row, which is 1 for most formats."""
        has_none = self._group_size or "float" in self._dtype
        return FLOAT(1) if has_none else self._number(self._scales, row)

    def _bytes(self, count: Any) -> Any:
        b, bits = self._builder, _BITS[self._dtype]
        return b.mul(count, LONG(bits // 8)) if bits >= 8 else b.lshr(count, LONG(1))

    def _number(self, address: Any, index: Any) -> Any:
        b = self._builder
        return b.load(b.gep(b.inttoptr(address, FLOAT.as_pointer()), [index]))

    def _load(self, row: Any, column: Any) -> Any:
        b = self._builder

        def load(kind: Any, count: int = LANES) -> Any:
            pointer = ir.VectorType(kind, count).as_pointer()
            return b.load(b.inttoptr(self.address(row, column), pointer), align=1)

        match self._dtype:
            case "float32":
                return load(FLOAT)
            case "float16":
                return b.fpext(load(ir.HalfType()), FLOATS)
            case "bfloat16":  # the upper half of a float32
                return b.bitcast(b.shl(b.zext(load(ir.IntType(16)), INTS), INTS(16)), FLOATS)
            case "int8":
                return b.sitofp(b.sext(load(ir.IntType(8)), INTS), FLOATS)
            case "int32" | "int16":
                words = load(INT, LANES // 8)
                spread = b.shuffle_vector(words, words, INTS([lane // 8 for lane in range(LANES)]))
                topmost = b.shl(spread, INTS([28 - lane % 8 * 4 for lane in range(LANES)]))
                signed = b.ashr(topmost, INTS(28))
                return (
                    b.sitofp(signed, FLOATS) if self._dtype == "int32" else _widen(b, signed, 2, 1)
                )
        return _widen(b, b.sext(load(ir.IntType(8)), INTS), 4, 3)


def _widen(b: Any, signed: Any, exponent: int, mantissa: int) -> Any:
    """Widen floats with these numbers of bits.

    It never goes through a subnormal float32: some processors are very slow with those.
    """
    size, bias = b.and_(signed, INTS(2 ** (exponent + mantissa) - 1)), 2 ** (exponent - 1) - 1
    normal = b.add(b.shl(size, INTS(23 - mantissa)), INTS((127 - bias) << 23))
    small = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS(2.0 ** (1 - bias - mantissa))), INTS)
    chosen = b.select(b.icmp_signed("<", size, INTS(2**mantissa)), small, normal)
    return b.bitcast(b.or_(chosen, b.and_(signed, INTS(-(2**31)))), FLOATS)
