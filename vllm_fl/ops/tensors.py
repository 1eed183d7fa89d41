"""Small tensor helpers that layers and kernels share."""

from __future__ import annotations

import torch
from torch import Tensor

Rows = slice | Tensor
"""Some rows of a batch: a slice, or a tensor of indices."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to a device without blocking, which needs dense, pinned memory."""
    if device.type in ("cpu", "meta"):
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def take_rows(x: Tensor, rows: Rows) -> Tensor:
    """Return ``x[rows]``, for a slice or a tensor of row indices."""
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def put_rows(output: Tensor, rows: Rows, values: Tensor) -> None:
    """``output[rows] = values``, without an indexed assignment, which is slow on the 310P.

    That chip would run one on its AI CPU.
    """
    if isinstance(rows, slice):
        output[rows] = values
    else:
        output.index_copy_(0, rows, values)


def storage_id(tensor: Tensor) -> int:
    """Return a key that is equal for tensors which share a storage, on the meta device too."""
    return int(tensor.untyped_storage()._cdata)


def last_element(tensor: Tensor) -> int:
    """Return the offset of a tensor's last element in its storage."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + span
