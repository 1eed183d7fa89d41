"""The reference operators that torch has a faster way for on a GPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops import Kernel
from vllm_fl.ops.backends import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)  # one kernel


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    if _has_grouped_mm(x, w2):
        rows, order, ends = reference.sort_by_expert(x, ids, w13.shape[0])
        hidden = reference.activate(grouped_linear(rows, w13, ends), activation)
        return reference.sum_by_token(grouped_linear(hidden, w2, ends), order, weights)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _through_every_expert(x, w13, w2, weights, ids.clamp(min=0), activation)
    return reference.fused_experts(x, w13, w2, weights, ids, activation)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if _has_grouped_mm(rows, weights):
        return torch._grouped_mm(rows, weights.mT, ends.int())
    if not (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
        return reference.grouped_linear(rows, weights, ends)
    numbers = torch.arange(len(rows), device=rows.device)
    return (rows @ weights.mT)[torch.bucketize(numbers, ends, right=True), numbers]


def _has_grouped_mm(x: Tensor, w2: Tensor) -> bool:
    aligned = w2.shape[1] % 8 == w2.shape[2] % 8 == 0
    usable = x.is_cuda and x.dtype == torch.bfloat16 and aligned
    return usable and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _through_every_expert(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """More arithmetic, but no shape depends on the routing, as a CUDA graph demands."""
    shares = weights.new_zeros(x.shape[0], w13.shape[0]).scatter_add_(1, ids.long(), weights)
    outputs = reference.activate(x @ w13.mT, activation) @ w2.mT
    return (outputs * shares.T[..., None]).sum(dim=0).to(x.dtype)


def load() -> list[Kernel]:
    return reference.load(rms_norm, fused_add_rms_norm, fused_experts, grouped_linear)
