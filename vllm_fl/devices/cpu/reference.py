"""The CPU's versions of the reference operators, where torch has a faster way there."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops import Kernel
from vllm_fl.ops.backends import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm, as one torch operator in float32."""
    if x.dtype == weight.dtype == torch.float32:  # the reference's own steps, without Python
        return F.rms_norm(x, weight.shape, weight, eps)
    return reference.rms_norm(x, weight, eps)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Residual add and RMS norm."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def load() -> list[Kernel]:
    """Return the reference kernels, with these in place of the general ones."""
    return reference.load(rms_norm, fused_add_rms_norm)
