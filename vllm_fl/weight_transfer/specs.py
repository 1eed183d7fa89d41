"""The description of one tensor, and its place in a buffer of bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from vllm_fl.weight_transfer.errors import WeightTransferError

Weight = tuple[str, torch.Tensor]

ALIGNMENT = 16


class Spec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Spec:
        return cls(name, tensor.dtype, tuple(tensor.shape))

    @classmethod
    def parse(cls, name: object, dtype_name: object, shape: object) -> Spec:
        if not isinstance(name, str) or not name:
            raise WeightTransferError(f"{name!r} is not the name of a weight")
        dtype = vars(torch).get(str(dtype_name).removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise WeightTransferError(f"{name} has the dtype {dtype_name!r}, which torch lacks")
        if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
            raise WeightTransferError(f"{name} has the shape {shape!r}, which is no list of sizes")
        return cls(name, dtype, tuple(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def form(self) -> str:
        return f"{self.dtype_name} {list(self.shape)}"

    def row(self) -> list[Any]:
        """What ``parse`` takes, fit for JSON."""
        return [self.name, self.dtype_name, list(self.shape)]

    def check(self, tensor: torch.Tensor) -> None:
        if tensor.dtype != self.dtype or tensor.shape != self.shape:
            found = Spec.of(self.name, tensor).form
            raise WeightTransferError(f"{self.name} was announced as {self.form}, but is {found}")

    def view(self, buffer: torch.Tensor, offset: int = 0) -> torch.Tensor:
        return buffer[offset : offset + self.nbytes].view(self.dtype).view(self.shape)


def columns(specs: Sequence[Spec]) -> dict[str, Any]:
    """The three fields by which an update lists its tensors."""
    return {
        "names": [spec.name for spec in specs],
        "dtype_names": [spec.dtype_name for spec in specs],
        "shapes": [list(spec.shape) for spec in specs],
    }


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def layout(specs: Iterable[Spec]) -> tuple[list[int], int]:
    """Where each tensor starts when they share a buffer, and where the last one ends."""
    offsets, end = [], 0
    for spec in specs:
        offsets.append(aligned(end))
        end = offsets[-1] + spec.nbytes
    return offsets, end


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().contiguous().view(-1)
    # torch calls one element contiguous whatever its stride, but will not reinterpret it.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
