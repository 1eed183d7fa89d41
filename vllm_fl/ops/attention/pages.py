"""A layer's KV cache with the attention over it: what a kernel of ``attention`` gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.attention.cache import SlotCache
from vllm_fl.ops.attention.plan import Call, Step, put_rows


@dataclass(eq=False)
class Heads:
    """How one layer scores. Layers that share a cache may differ in this."""

    number: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    """ALiBi's, one for each head."""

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


class LayoutError(Exception):
    """A kernel cannot read the cache as vLLM has laid it out."""


class Pages(ABC):
    """Built from vLLM's ``[blocks, kv_heads, block_size, 2 * head_size]``.

    A tensor on the meta device only describes the cache, which the kernel then allocates.
    """

    def __init__(self, cache: Tensor) -> None:
        _, self.kv_heads, self.block_size, both = cache.shape
        self.head_size = both // 2

    @abstractmethod
    def write(self, step: Step, key: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None: ...


class TorchPages(Pages):
    """The reference."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self.cache = SlotCache(cache)

    def write(self, step: Step, key: Tensor, value: Tensor) -> None:
        self.cache.write(step, key, value)

    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None:
        calls = step.calls(heads.window)
        if len(calls) == 1 and calls[0].slots.shape[0] * calls[0].queries == output.shape[0]:
            output.copy_(self._attend(query, heads, calls[0]))
            return
        for call in calls:
            put_rows(output, call.tokens, self._attend(query[call.tokens], heads, call))

    def _attend(self, query: Tensor, heads: Heads, call: Call) -> Tensor:
        key, value = self.cache.read(call.slots)
        requests, _, queries, _ = call.distance.shape
        if not heads.adjusted and queries == 1:
            # The heads that share a key head become its queries, so keys are read once.
            grouped = query.view(requests, self.kv_heads, -1, self.head_size)
            visible = call.visible
            if visible is not None:  # an NPU's kernel wants a row of the mask for each query
                visible = visible.expand(-1, -1, grouped.shape[2], -1)
            result = F.scaled_dot_product_attention(grouped, key, value, visible, scale=heads.scale)
            return result.flatten(1, 2)
        query = query.unflatten(0, (requests, queries)).transpose(1, 2)
        if not heads.adjusted:
            result = F.scaled_dot_product_attention(
                query, key, value, call.visible, scale=heads.scale, enable_gqa=True
            )
        else:
            result = self._attend_with_adjusted_scores(query, key, value, heads, call)
        return result.transpose(1, 2).flatten(0, 1)

    def _attend_with_adjusted_scores(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Heads, call: Call
    ) -> Tensor:
        grouped = query.unflatten(1, (self.kv_heads, -1)).float()
        scores = (grouped @ key[:, :, None].mT.float()).flatten(1, 2) * heads.scale
        scores = heads.adjust(scores, call.distance)
        if call.visible is not None:
            scores.masked_fill_(~call.visible, -torch.inf)
        weights: Tensor = scores.softmax(dim=-1).to(value.dtype).unflatten(1, (self.kv_heads, -1))
        return (weights @ value[:, :, None]).flatten(1, 2)
