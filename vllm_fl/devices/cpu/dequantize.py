"""The kernel that writes a whole quantized weight as float32."""

from __future__ import annotations

from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import LANES, LONG, floats
from vllm_fl.devices.cpu.weight_reader import WeightReader, name_of


def build(dtype: torch.dtype, group_size: int, has_offsets: bool) -> openmp.Compiled:
    """Compile the kernel for a weight's format."""
    name = name_of(dtype)

    def dequantize(
        values: int, scales: int, offsets: int, rows: int, columns: int, output: int
    ) -> None:
        weight = values, scales, offsets, rows, columns
        for row in openmp.share(rows):
            _write_row(weight, row, floats(output, row * columns), name, group_size, has_offsets)

    return openmp.Compiled(dequantize, name, group_size, has_offsets)


@intrinsic(prefer_literal=True)
def _write_row(
    _: Any, weight: Any, row: Any, output: Any, dtype: Any, group: Any, offsets: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader, (row, output) = WeightReader(b, args[0], dtype, group, offsets), args[1:3]
        with cgutils.for_range_slice(b, LONG(0), reader.columns, LONG(LANES)) as (column, _):
            place = openmp.vector_at(b, b.gep(output, [column]), 0)
            b.store(reader.load_scaled(row, column), place, align=4)

    return numba.void(weight, row, output, dtype, group, offsets), emit
