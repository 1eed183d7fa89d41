"""Takes tokens to their experts and back, around products that the caller brings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.ops.backends import reference

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes rows sorted by expert, where each expert's rows end, and which choice each row is."""


def through(
    experts: Experts, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, count: int, shared: bool
) -> Tensor:
    """``count`` experts are here. If they are ``shared`` out among ranks, others' ids are -1."""
    # Choices that other ranks hold go behind the last expert's rows, where no product reaches.
    places = ids.masked_fill(ids < 0, count) if shared else ids
    rows, order, ends = reference.sort_by_expert(x, places, count)
    if layer.apply_router_weight_on_input:
        rows = (rows * weights.flatten().index_select(0, order)[:, None]).to(x.dtype)
        weights = torch.ones_like(weights)
    rows = experts(rows, ends, order)
    if shared:
        rows.masked_fill_(ids.flatten().index_select(0, order)[:, None] < 0, 0)
    return reference.sum_by_token(rows, order, weights)
