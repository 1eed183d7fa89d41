"""Device memory as CANN is told of it, read and written through CPU tensors."""

import ctypes
import math
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F

DTYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    4: torch.uint8,
    6: torch.int16,
    8: torch.uint32,
    9: torch.int64,
    10: torch.uint64,
    11: torch.float64,
    12: torch.bool,
    27: torch.bfloat16,
}
FRACTAL_NZ = 29
_ATB_TENSOR = struct.Struct("ii8qQQQQ")
_ATB_VECTOR = 16 + 65 * _ATB_TENSOR.size + 8  # capacity and size, room for 65, a pointer


class Refusal(Exception):
    """CANN would reject the call."""


def require(condition, limit):
    if not condition:
        raise Refusal(limit)


def array(kind, address, count):
    return (kind * count).from_address(address)[:] if count else []


def memory(address, dtype, count):
    if not count:
        return torch.empty(0, dtype=dtype)
    buffer = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(buffer, dtype=dtype)


class Operand(NamedTuple):
    address: int
    dtype: torch.dtype
    shape: tuple
    stored: tuple
    """The shape of its whole storage."""

    fractal: bool = False
    strides: tuple | None = None
    offset: int = 0
    on_host: object = None
    """The copy of its values, if they were in the host's memory."""

    @property
    def value(self):
        """A view of the memory, or a copy where that is FRACTAL_NZ."""
        if not math.prod(self.shape):
            return torch.empty(self.shape, dtype=self.dtype)
        if not self.fractal:
            if self.strides is None:
                return self.raw.view(self.shape)
            return self.raw.as_strided(self.shape, self.strides, self.offset)
        require(not self.offset, "a FRACTAL_NZ operand must start where its storage does")
        rows = self._tiles.permute(0, 2, 1, 3).flatten(2)
        if self.strides and self.strides[-2] == 1 != self.strides[-1]:
            rows = rows.mT
        return rows[:, : self.shape[-2], : self.shape[-1]].reshape(self.shape)

    def write(self, result):
        found = tuple(result.shape)
        require(found == self.shape, f"the result has the shape {found}, and out has {self.shape}")
        if not self.fractal:
            self.value.copy_(result.clone())
            return
        _, across, down, width = self._tiles.shape
        rows = F.pad(result, (0, across * width - found[-1], 0, down - found[-2]))
        self._tiles.copy_(rows.reshape(-1, down, across, width).permute(0, 2, 1, 3))

    @property
    def raw(self):
        return memory(self.address, self.dtype, math.prod(self.stored))

    @property
    def _tiles(self):
        """FRACTAL_NZ keeps each matrix as strips of 16 columns, with its rows padded to 16."""
        *_, across, down, height, width = self.stored
        return self.raw.view(-1, across, down * height, width)


def atb_operands(address):
    """An ATB call's inputs, then its outputs."""
    found = []
    for vector in (address, address + _ATB_VECTOR):
        count = ctypes.c_int64.from_address(vector + 8).value
        packed = ctypes.string_at(vector + 16, count * _ATB_TENSOR.size)
        for dtype, format, *sizes, rank, device, host, _ in _ATB_TENSOR.iter_unpack(packed):
            shape, dtype, kept = tuple(sizes[:rank]), DTYPES[dtype], None
            if host:
                size = math.prod(shape) * dtype.itemsize
                kept = ctypes.create_string_buffer(ctypes.string_at(host, size))
            place = device or (kept and ctypes.addressof(kept))
            found.append(Operand(place, dtype, shape, shape, format == FRACTAL_NZ, on_host=kept))
    return found
