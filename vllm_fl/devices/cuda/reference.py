"""CUDA's versions of the reference operators, where torch has a faster way there."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops import Kernel, quantization
from vllm_fl.ops.backends import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm, as one torch kernel."""
    return F.rms_norm(x, weight.shape, weight, eps)  # one kernel


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Residual add and RMS norm."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """MoE experts by ``torch._grouped_mm`` where it runs, and always safe to capture in a graph."""
    if _has_grouped_mm(x, w2):
        gate = partial(reference.activate, activation=activation)
        return reference.grouped_experts(x, w13, w2, weights, ids, gate, grouped_linear)
    if _is_captured(x):
        return _through_every_expert(x, w13, w2, weights, ids.clamp(min=0), activation)
    return reference.fused_experts(x, w13, w2, weights, ids, activation)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A grouped matmul that is safe to capture in a CUDA graph."""
    if _has_grouped_mm(rows, weights):
        return torch._grouped_mm(rows, weights.mT, ends.int())
    if not _is_captured(rows):
        return reference.grouped_linear(rows, weights, ends)
    numbers = torch.arange(len(rows), device=rows.device)
    return (rows @ weights.mT)[reference.expert_of_rows(rows, ends), numbers]


def quantized_grouped_linear(
    rows: Tensor,
    weights: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    ends: Tensor,
    round_inputs: bool,
) -> Tensor:
    """A grouped matmul on quantized weights that is safe to capture in a CUDA graph."""
    if not _is_captured(rows):
        return quantization.quantized_grouped_linear(rows, weights, scales, offsets, ends, False)
    if len(rows) >= len(weights):
        plain = quantization.dequantize(weights, scales, offsets, rows.dtype)
        return grouped_linear(rows, plain, ends)
    chosen = reference.expert_of_rows(rows, ends)
    shifts = None if offsets is None else offsets[chosen]
    plain = quantization.dequantize(weights[chosen], scales[chosen], shifts, rows.dtype)
    return (plain @ rows[..., None])[..., 0]


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_grouped_mm(x: Tensor, w2: Tensor) -> bool:
    aligned = w2.shape[1] % 8 == w2.shape[2] % 8 == 0
    usable = x.is_cuda and x.dtype == torch.bfloat16 and aligned
    return usable and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _through_every_expert(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """Run every token through every expert, so that no shape depends on the routing."""
    shares = weights.new_zeros(x.shape[0], w13.shape[0]).scatter_add_(1, ids.long(), weights)
    outputs = reference.activate(x @ w13.mT, activation) @ w2.mT
    return (outputs * shares.T[..., None]).sum(dim=0).to(x.dtype)


def load() -> list[Kernel]:
    """Return the reference kernels, with these in place of the general ones."""
    matmuls = fused_experts, grouped_linear, quantized_grouped_linear
    return reference.load(rms_norm, fused_add_rms_norm, *matmuls)
