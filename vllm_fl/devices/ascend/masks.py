"""Assignment through a mask without a wait. torch_npu would upload it, and read its count back."""

from __future__ import annotations

from torch import Tensor

from vllm_fl.device.copies import upload


def put_masked(target: Tensor, mask: Tensor, rows: Tensor) -> None:
    """``target[mask] = rows``"""
    if mask.device.type == "cpu" and mask.shape == target.shape[:1] and mask.sum() == len(rows):
        target.index_copy_(0, upload(mask.nonzero()[:, 0], target.device), rows)
    else:
        target[mask] = rows
