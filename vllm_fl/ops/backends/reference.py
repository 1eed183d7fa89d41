"""The ``reference`` back end: every operator in plain torch.

It defines what kernels must compute.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops import mamba, quantization
from vllm_fl.ops.attention.mla import MLAPages
from vllm_fl.ops.attention.pages import TorchPages
from vllm_fl.ops.kernel import EXTRAS, Kernel

Experts = Callable[[Tensor, Tensor], Tensor]
"""Runs the experts, given rows that are sorted by expert, and where each expert's rows end."""


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm, computed in float32."""
    return _normalize(x.float(), eps).to(x.dtype) * weight


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of ``x + residual``, and that sum."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm that scales by ``1 + weight``."""
    return (_normalize(x.float(), eps) * (1 + weight.float())).to(x.dtype)


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """SiLU of the first half of the features, times the second half."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def gelu_and_mul(x: Tensor, approximate: str) -> Tensor:
    """GELU of the first half of the features, times the second half."""
    gate, up = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool
) -> tuple[Tensor, Tensor]:
    """Rotate the first ``cos_sin.shape[1]`` features of ``[tokens, heads, head_size]``."""
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    return _rotate(query, cos, sin, neox), _rotate(key, cos, sin, neox)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, neox: bool) -> Tensor:
    half = cos.shape[-1]
    if neox:
        a, b = x[..., :half], x[..., half : 2 * half]
        rotated = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
    else:
        a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        rotated = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)
    return rotated if 2 * half == x.shape[-1] else torch.cat((rotated, x[..., 2 * half :]), dim=-1)


def topk_routing(
    logits: Tensor, bias: Tensor | None, top_k: int, scoring: str, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Top-k MoE routing: float32 weights and int32 ids. The bias affects only the choice."""
    scores = score(logits, scoring)
    return _pick(scores, scores if bias is None else scores + bias, top_k, renormalize, scale)


def grouped_topk(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    """Top-k routing within the best groups of experts.

    A group is ranked by its best expert, or with a bias by the sum of its best two.
    """
    scores = score(logits, scoring)
    merit = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    group_merit = merit.amax(dim=-1) if bias is None else merit.topk(2).values.sum(dim=-1)
    losers = torch.ones_like(group_merit, dtype=torch.bool)
    losers.scatter_(1, group_merit.topk(top_groups).indices, False)
    merit = merit.masked_fill(losers[..., None], -torch.inf).flatten(1)
    return _pick(scores, merit, top_k, renormalize, scale)


def score(logits: Tensor, scoring: str) -> Tensor:
    """Turn router logits into scores, by sigmoid or softmax."""
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(dim=-1)


def _pick(
    scores: Tensor, merit: Tensor, top_k: int, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    ids = merit.topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return (weights if scale == 1 else weights * scale), ids.int()


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """Run each token through its experts' gated MLPs, and sum the results by weight."""
    gate = partial(activate, activation=activation)
    return grouped_experts(x, w13, w2, weights, ids, gate, grouped_linear)


def grouped_experts(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate: Callable[[Tensor], Tensor],
    grouped_matmul: Callable[[Tensor, Tensor, Tensor], Tensor],
    dispatch: Callable[..., Tensor] | None = None,
) -> Tensor:
    """``fused_experts`` for a back end that brings its own ``grouped_linear`` and gate."""

    def experts(rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_matmul(gate(grouped_matmul(rows, w13, ends)), w2, ends)

    return (dispatch or moe_dispatch)(x, weights, ids, len(w13), experts)


def grouped_linear(
    rows: Tensor, weights: Tensor, ends: Tensor, matmul: Callable[..., Tensor] = F.linear
) -> Tensor:
    """A grouped matmul: each group of rows times its own ``[outputs, inputs]`` weight."""
    output, start = rows.new_empty(len(rows), weights.shape[1]), 0
    for group, end in enumerate(ends.tolist()):
        if start < end:
            output[start:end] = matmul(rows[start:end], weights[group])
        start = end
    return output


def moe_dispatch(x: Tensor, weights: Tensor, ids: Tensor, count: int, experts: Experts) -> Tensor:
    """Give each of ``count`` experts its tokens' rows, and sum each token's results by weight."""
    # As floats, since an NPU sorts integers on its slow AI CPU. Padding rows have the expert -1.
    chosen, order = ids.flatten().float().clamp(min=0).sort()
    every_expert = torch.arange(count, dtype=chosen.dtype, device=x.device)
    ends = (chosen <= every_expert[:, None]).sum(dim=1)
    rows = experts(x.index_select(0, order // ids.shape[1]), ends)
    by_token: Tensor = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
    return (by_token * weights[..., None]).sum(dim=1).to(rows.dtype)


def expert_of_rows(rows: Tensor, ends: Tensor) -> Tensor:
    """Return the expert of each sorted row. Rows behind the last end count as the last one's."""
    numbers = torch.arange(len(rows), device=rows.device)
    return (numbers[:, None] >= ends[:-1]).sum(dim=1)


def activate(x: Tensor, activation: str) -> Tensor:
    """Apply the gated activation of this name."""
    if activation == "silu":
        return silu_and_mul(x)
    return gelu_and_mul(x, "tanh" if activation == "gelu_tanh" else "none")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear``."""
    return F.linear(x, weight, bias)


def attention(cache: Tensor, device: torch.device) -> TorchPages:
    """Return the reference attention kernel on a layer's KV cache."""
    return TorchPages(torch.zeros_like(cache, device=device) if cache.is_meta else cache)


def latent_attention(cache: Tensor, device: torch.device) -> MLAPages:
    """Return the reference MLA kernel on a layer's KV cache."""
    return MLAPages(torch.zeros_like(cache, device=device) if cache.is_meta else cache)


def load(*better: Callable[..., Any]) -> list[Kernel]:
    """Return the reference kernels. ``better`` are a device's own versions, matched by name."""
    functions: tuple[Callable[..., Any], ...] = (
        rms_norm,
        fused_add_rms_norm,
        gemma_rms_norm,
        silu_and_mul,
        gelu_and_mul,
        rotary_embedding,
        topk_routing,
        grouped_topk,
        fused_experts,
        grouped_linear,
        moe_dispatch,
        linear,
        quantization.quantized_linear,
        quantization.quantized_grouped_linear,
        quantization.dequantize,
        attention,
        latent_attention,
        mamba.causal_conv1d,
        mamba.gated_delta_rule,
        mamba.state_space_scan,
    )
    by_name = {function.__name__: function for function in (*functions, *better)}
    syncing = (fused_experts, grouped_linear, quantization.quantized_grouped_linear)
    return [
        Kernel(name, function, extras=tuple(EXTRAS), syncs=function in syncing)
        for name, function in by_name.items()
    ]
