"""Torch versions of the Beam model's fused Triton kernels. Like those, they compute in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_fl.ops.backends import reference
from vllm_fl.triton_fallbacks.tensors import require


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm."""
    return reference.rms_norm(x.float(), weight.float(), eps).to(x.dtype)


def norm_residual_norm(
    x: Tensor,
    residual: Tensor,
    post_weight: Tensor,
    post_eps: float,
    next_weight: Tensor | None,
    next_eps: float | None,
    scales: tuple[float, float],
    *,
    launch_pdl: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the new residual, and its norm for the next layer if there is one."""
    total = rms_norm(x, post_weight, post_eps) * scales[0] + residual.to(x.dtype) * scales[1]
    return total, None if next_weight is None else rms_norm(total, next_weight, next_eps or 0.0)


def silu_mul(x: Tensor) -> Tensor:
    """The SiLU gate."""
    return reference.silu_and_mul(x.float()).to(x.dtype)


def softcap_logits(logits: Tensor, cap: float) -> Tensor:
    """Soft-cap the logits in place."""
    return logits.copy_(torch.tanh(logits.float() / cap) * cap)


def output_gate(
    attn_output: Tensor, gate: Tensor, gate_bias: Tensor, *, num_heads: int, head_dim: int
) -> Tensor:
    """Scale the attention output by its sigmoid gate."""
    return attn_output * torch.sigmoid(gate + gate_bias.repeat_interleave(head_dim))


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    head_dim: int,
    rotary_dim: int = 0,
    is_neox_style: bool = True,
    *,
    ssmax: bool = False,
    value: Tensor | None = None,
    kv_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Normalize each head, then apply RoPE, or else scale the queries by their position."""
    require(kv_cache is None, "Beam's own write to the KV cache")
    query, key = (
        rms_norm(x.unflatten(-1, (-1, head_dim)), weight, eps).float()
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    if cos_sin_cache is not None:
        query, key = reference.rotary_embedding(positions, query, key, cos_sin_cache, is_neox_style)
    elif ssmax:
        query = query * (1 + (positions[:, None, None] + 1) / 2048) ** 0.1
    return query.flatten(1).to(q.dtype), key.flatten(1).to(k.dtype)
