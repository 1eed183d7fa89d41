"""CUDA's ``vendor`` back end: adapters for vLLM's own kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from vllm_fl import _machine
from vllm_fl.ops.backends.reference import score
from vllm_fl.ops.kernel import Kernel, Spec, UnavailableError


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """vLLM's RMS norm kernel."""
    output = x.new_empty(x.shape)
    ops.rms_norm(output, x, weight, eps)
    return output


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """vLLM's residual add and RMS norm kernel, which works in place."""
    ops.fused_add_rms_norm(x, residual, weight, eps)
    return x, residual


def silu_and_mul(x: Tensor) -> Tensor:
    """vLLM's SiLU gate kernel."""
    return _gate(torch.ops._C.silu_and_mul, x)


def gelu_and_mul(x: Tensor, approximate: str) -> Tensor:
    """vLLM's GELU gate kernels."""
    kernels = torch.ops._C
    return _gate(kernels.gelu_tanh_and_mul if approximate == "tanh" else kernels.gelu_and_mul, x)


def _gate(kernel: Any, x: Tensor) -> Tensor:
    output = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    kernel(output, x.contiguous())
    return output


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool
) -> tuple[Tensor, Tensor]:
    """vLLM's RoPE kernel, which works in place."""
    ops.rotary_embedding(positions, query, key, query.shape[-1], cos_sin, neox)
    return query, key


def topk_routing(
    logits: Tensor, bias: Tensor | None, top_k: int, scoring: str, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """vLLM's ``topk_softmax``, or with a bias its grouped kernel on one group."""
    if bias is not None:
        return grouped_topk(logits, bias, top_k, scoring, renormalize, scale, 1, 1)
    weights = logits.new_empty(logits.shape[0], top_k)
    ids, source_rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    ops.topk_softmax(weights, ids, source_rows, logits.contiguous(), renormalize)
    return (weights if scale == 1 else weights * scale), ids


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
    """vLLM's grouped top-k routing kernel."""
    kernel_scores = scoring == "sigmoid"
    scores = logits.contiguous() if kernel_scores else score(logits, scoring)
    weights, ids = ops.grouped_topk(
        scores, groups, top_groups, top_k, renormalize, scale, bias, int(kernel_scores)
    )
    return weights, ids


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """vLLM's Triton MoE kernel."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return fused_experts(x.contiguous(), w13, w2, weights, ids)


def _plain_limits(spec: Spec) -> str | None:
    return None if spec["biased"] or spec["scoring"] == "softmax" else "needs softmax or a bias"


def _grouped_limits(spec: Spec) -> str | None:
    fits = spec["biased"] and spec["groups"] <= 32 and spec["top_k"] <= 32
    return None if fits else "needs a bias, and takes the top 32 of 32 groups at most"


def _silu_only(spec: Spec) -> str | None:
    return None if spec["activation"] == "silu" else "is adapted for SiLU experts only"


def load() -> list[Kernel]:
    """Return these kernels. Raises ``UnavailableError`` if vLLM was built without them."""
    if not _machine.vllm_has_kernels():
        raise UnavailableError("this vLLM was built without its kernels")
    return [
        Kernel("rms_norm", rms_norm),
        Kernel("fused_add_rms_norm", fused_add_rms_norm, in_place=True),
        Kernel("silu_and_mul", silu_and_mul),
        Kernel("gelu_and_mul", gelu_and_mul),
        Kernel("rotary_embedding", rotary_embedding, in_place=True),
        Kernel("topk_routing", topk_routing, (torch.float32,), _plain_limits),
        Kernel("grouped_topk", grouped_topk, (torch.float32,), _grouped_limits),
        Kernel("fused_experts", fused_experts, limits=_silu_only),
    ]
