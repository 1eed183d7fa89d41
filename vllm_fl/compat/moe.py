"""What a MoE method is handed: the routing, or in older releases the means to compute it."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def routing(layer: Any, x: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if "topk_ids" in arguments:
        return arguments["topk_weights"], arguments["topk_ids"]
    router = arguments.get("router", layer)
    weights, ids, *_ = router.select_experts(
        hidden_states=x, router_logits=arguments["router_logits"]
    )
    return weights, ids
