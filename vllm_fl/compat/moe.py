"""What a MoE method is handed: the routing, or in older releases the means to compute it."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def routing(layer: Any, x: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Weights, and ids among this rank's experts. One that another rank holds is -1, and weighs 0.

    Under data parallelism vLLM has already gathered every engine's tokens into ``x``.
    """
    if "topk_ids" in arguments:
        weights, ids = arguments["topk_weights"], arguments["topk_ids"]
    else:
        router = arguments.get("router", layer)
        weights, ids, *_ = router.select_experts(
            hidden_states=x, router_logits=arguments["router_logits"]
        )
    if (local := layer.expert_map) is None:
        return weights, ids
    found = local.index_select(0, ids.flatten().clamp(min=0)).view_as(ids)
    ids = found.masked_fill(ids < 0, -1)
    return weights.masked_fill(ids < 0, 0), ids
