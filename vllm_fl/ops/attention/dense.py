"""Attention over keys that have been gathered, in plain torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.attention.plan import Call


@dataclass(eq=False)
class Heads:
    """How one layer scores. Layers that share a cache may differ in this."""

    number: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    """ALiBi's, one for each head."""

    sinks: Tensor | None = None
    """For each head, the score of one more key whose value is zero."""

    chosen: Tensor | None = None
    """``[tokens, count]``: where a context is longer than that, the positions that a token sees."""

    @property
    def adjusted(self) -> bool:
        return self.soft_cap is not None or self.slopes is not None

    @cached_property
    def scoring(self) -> Tensor:
        """The scale, the cap or 0, and each head's slope, on the host."""
        slopes = [0] * self.number if self.slopes is None else self.slopes.tolist()
        values = [self.scale, self.soft_cap or 0, *slopes]
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def adjust(self, scores: Tensor, distance: Tensor) -> Tensor:
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.slopes is not None:
            self.slopes = self.slopes.to(scores.device)
            scores -= self.slopes[:, None, None] * distance
        return scores


def attend(query: Tensor, key: Tensor, value: Tensor, heads: Heads, call: Call) -> Tensor:
    """``[tokens, heads, size]`` queries over ``[requests, kv_heads, length, size]``."""
    requests, kv_heads, _, size = key.shape
    is_plain = not heads.adjusted and heads.sinks is None
    if is_plain and call.queries == 1:
        # The heads that share a key head become its queries, so keys are read once.
        grouped = query.view(requests, kv_heads, -1, size)
        result = _fused(grouped, key, value, call.visible, heads.scale)
        return result.flatten(1, 2)
    query = query.unflatten(0, (requests, call.queries)).transpose(1, 2)
    if is_plain:
        result = _fused(query, key, value, call.visible, heads.scale)
    else:
        result = _with_adjusted_scores(query, key, value, heads, call)
    return result.transpose(1, 2).flatten(0, 1)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is not None:  # an NPU's kernel wants a row of the mask for each query
        mask = mask.expand(-1, -1, query.shape[2], -1)
    shared = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=shared)


def _with_adjusted_scores(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, call: Call
) -> Tensor:
    by_key_head = (key.shape[1], -1)
    scores = query.unflatten(1, by_key_head).float() @ key[:, :, None].mT.float()
    scores = heads.adjust(scores.flatten(1, 2) * heads.scale, call.distance)
    if call.visible is not None:
        scores.masked_fill_(~call.visible, -torch.inf)
    if heads.sinks is not None:
        sinks = heads.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights: Tensor = scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype)
    return torch.matmul(weights.unflatten(1, by_key_head), value[:, :, None]).flatten(1, 2)
