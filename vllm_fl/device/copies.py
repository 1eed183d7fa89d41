"""Copies to a device that do not make the host wait for it."""

from __future__ import annotations

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From dense, pinned memory, since a copy from anywhere else waits for the device."""
    if device.type in ("cpu", "meta"):
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
