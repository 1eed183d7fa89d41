"""The operators, and what torch.compile needs to know about each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Operator:
    arguments: str | None
    """Its schema; ``None`` where vLLM already hides the call from the compiler."""

    results: int
    fake: Callable[..., Any]
    """Gives empty, contiguous results of the right shape."""

    overwrites: tuple[int, ...] = ()
    """The arguments in which a kernel may leave its results."""

    inlined: bool = True
    """vLLM compiles it with the model. MoE layers are opaque to the compiler."""

    also_called: tuple[str, ...] = ()
    """Names under which vllm-plugin-FL's variables cover it."""

    for_layer: bool = False
    """It takes a whole layer's weights or cache, too much to time at each start. So the first
    kernel that passes its trial is taken."""


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _halved(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _routes(logits: Tensor, bias: Any, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], top_k)
    return weights, torch.empty_like(weights, dtype=torch.int32)


_NORM = "Tensor x, Tensor weight, float eps"
_QUANTIZED = "Tensor weight, Tensor scales, Tensor? offsets"
_ROUTING = "Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, float scale"

OPERATORS = {
    "rms_norm": Operator(_NORM, 1, _like),
    "fused_add_rms_norm": Operator(
        "Tensor x, Tensor residual, Tensor weight, float eps",
        2,
        lambda x, residual, *_: (_like(x), _like(residual)),
        overwrites=(0, 1),
        also_called=("rms_norm",),
    ),
    "gemma_rms_norm": Operator(_NORM, 1, _like),
    "silu_and_mul": Operator("Tensor x", 1, _halved),
    "gelu_and_mul": Operator("Tensor x, str approximate", 1, _halved),
    "rotary_embedding": Operator(
        "Tensor positions, Tensor query, Tensor key, Tensor cos_sin, bool neox",
        2,
        lambda positions, query, key, *_: (_like(query), _like(key)),
        overwrites=(1, 2),
    ),
    "topk_routing": Operator(_ROUTING, 2, _routes, inlined=False, also_called=("topk_softmax",)),
    "grouped_topk": Operator(f"{_ROUTING}, int groups, int top_groups", 2, _routes, inlined=False),
    "fused_experts": Operator(
        "Tensor x, Tensor w13, Tensor w2, Tensor weights, Tensor ids, str activation",
        1,
        _like,
        inlined=False,
        also_called=("fused_moe",),
    ),
    "grouped_linear": Operator(
        "Tensor rows, Tensor weights, Tensor ends",
        1,
        lambda rows, weights, _: rows.new_empty(len(rows), weights.shape[1]),
        inlined=False,
    ),
    # vLLM hides the core of a recurrent layer from the compiler.
    "causal_conv1d": Operator(None, 2, _like, inlined=False),
    "gated_delta_rule": Operator(None, 2, _like, inlined=False),
    "state_space_scan": Operator(None, 2, _like, inlined=False),
    "linear": Operator(
        "Tensor x, Tensor weight, Tensor? bias",
        1,
        lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)),
        for_layer=True,
    ),
    "quantized_linear": Operator(
        f"Tensor x, {_QUANTIZED}, Tensor? bias, bool round_inputs",
        1,
        lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
        inlined=False,
        for_layer=True,
    ),
    "quantized_grouped_linear": Operator(
        f"Tensor rows, {_QUANTIZED}, Tensor ends, bool round_inputs",
        1,
        lambda rows, weights, *_: rows.new_empty(len(rows), weights.shape[1]),
        inlined=False,
        for_layer=True,
    ),
    "dequantize": Operator(None, 1, _like, inlined=False, for_layer=True),
    # Its kernels take a layer's cache and a device, and give ``attention.pages.Pages``.
    "attention": Operator(
        None, 1, _like, inlined=False, also_called=("attention_backend",), for_layer=True
    ),
    # Likewise, and they give ``attention.latent.LatentPages``.
    "latent_attention": Operator(None, 1, _like, inlined=False, for_layer=True),
}
