"""MoE routing as vLLM does it, in float32, with the kernel that the dispatcher chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.ops.manager import resolve
from vllm_fl.triton_fallbacks.tensors import require

_SCORINGS = ("softmax", "sigmoid")


def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return each token's top-k expert weights and ids."""
    shape = dict(
        experts=logits.shape[-1],
        top_k=top_k,
        scoring=scoring,
        renormalize=bool(renormalize),
        biased=bias is not None,
        scaled=scale != 1,
    )
    bias = None if bias is None else bias.detach().float()
    args = (logits.float(), bias, top_k, scoring, bool(renormalize), float(scale))
    if top_groups >= groups:  # no group is left out
        weights, ids = resolve("topk_routing", torch.float32, **shape)(*args)
    else:
        grouped = resolve(
            "grouped_topk", torch.float32, groups=groups, top_groups=top_groups, **shape
        )
        weights, ids = grouped(*args, groups, top_groups)
    return weights, ids


def compute_routing(
    original: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    **kwargs: Any,
) -> Any:
    """Hook for ``GroupedTopKRouter._compute_routing``. Unknown settings go to the original."""
    if self.scoring_func not in _SCORINGS or self.num_fused_shared_experts:
        return original(self, hidden_states, router_logits, indices_type, **kwargs)
    experts, groups = router_logits.shape[-1], self.num_expert_group
    bias, scoring, scale = (
        self.e_score_correction_bias,
        self.scoring_func,
        self.routed_scaling_factor,
    )
    grouping = (groups, self.topk_group)
    if experts <= groups or experts % groups:
        grouping = (1, 1)
        if bias is None:  # vLLM then takes a plain softmax top-k, whatever the model asks for
            scoring, scale = "softmax", 1.0
    weights, ids = route(
        router_logits, bias, self.top_k, scoring, self.renormalize, scale, *grouping
    )
    return weights, ids if indices_type is None else ids.to(indices_type)


def grouped_topk(
    original: Callable[..., Any],
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
) -> Any:
    """Hook for ``grouped_topk``, on releases without router classes."""
    grouping = (num_expert_group, topk_group)
    bias, scale = e_score_correction_bias, routed_scaling_factor
    if scoring_func not in _SCORINGS:
        return original(
            hidden_states, gating_output, topk, renormalize, *grouping, scoring_func, scale, bias
        )
    return route(gating_output, bias, topk, scoring_func, renormalize, scale, *grouping)


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    """Replaces vLLM's compiled ``topk_softmax``. Padding rows are routed like any other."""
    found = route(
        gating_output, e_score_correction_bias, topk_ids.shape[1], "softmax", renormalize, 1
    )
    topk_weights.copy_(found[0])
    topk_ids.copy_(found[1])


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    """Replaces vLLM's compiled ``topk_sigmoid``."""
    bias, scale = e_score_correction_bias, routed_scaling_factor
    found = route(gating_output, bias, topk_ids.shape[1], "sigmoid", renormalize, scale)
    topk_weights.copy_(found[0])
    topk_ids.copy_(found[1])


def identity_experts(
    expert_indices: Tensor,
    expert_scales: Tensor,
    num_experts: int,
    zero_expert_type: str,
    hidden_states: Tensor,
) -> Tensor:
    """Return the output of LongCat's identity experts.

    Their choices become expert 0, with weight 0.
    """
    require(zero_expert_type == "identity", f"experts of the type {zero_expert_type}")
    is_idle = expert_indices >= num_experts
    share = (expert_scales * is_idle).sum(dim=1, keepdim=True)
    expert_indices.masked_fill_(is_idle, 0)
    expert_scales.masked_fill_(is_idle, 0)
    return (hidden_states * share).to(hidden_states.dtype)


def keep_float32(original: Callable[..., None], self: Any, out_dtype: torch.dtype) -> None:
    """Hook for ``GateLinear.set_out_dtype``: keeps the router logits in float32."""
    original(self, torch.float32)
