"""Paged attention in plain torch, and the ``Pages`` interface that an ``attention`` kernel has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.attention.metadata import AttentionMetadata, Call, Decodes
from vllm_fl.ops.tensors import put_rows, take_rows


class SlotCache:
    """A layer's KV cache, addressed by slot.

    The tensor is vLLM's ``[blocks, kv_heads, block_size, 2 * head_size]``. Slot ``n`` is token
    ``n % block_size`` of block ``n // block_size``. The strides are vLLM's choice, so the flat view
    is used only where they allow one.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._pages = tensor.transpose(1, 2)
        self._block_size, self._geometry = tensor.shape[2], (tensor.shape, tensor.stride())
        is_flat = self._pages.stride(0) == self._block_size * self._pages.stride(1)
        self._rows = self._pages.flatten(0, 1) if is_flat else None

    def write(self, step: AttentionMetadata, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store a step's keys and values in its slots."""
        rows = torch.cat((key, value), dim=-1)
        if self._rows is not None:
            self._rows.index_copy_(0, step.slots, rows)
        else:
            self._pages[step.places] = rows

    def rows(self, slots: torch.Tensor) -> torch.Tensor:
        """Gather ``[requests, length]`` slots as ``[requests, heads, length, width]``."""
        if self._rows is not None:
            rows = torch.unflatten(self._rows.index_select(0, slots.flatten()), 0, slots.shape)
        else:
            rows = self._pages[slots // self._block_size, slots % self._block_size]
        return rows.transpose(1, 2)

    def places(self, decodes: Decodes) -> torch.Tensor:
        """Return each key's element offset in the tensor, checked so that a kernel need not."""
        geometry = self._geometry
        if geometry not in decodes.places:
            blocks, offsets = decodes.blocks, decodes.offsets
            lowest, highest = blocks.min(), blocks.max()
            if lowest < 0 or highest >= len(self.tensor):
                raise IndexError(
                    f"the block table names blocks {lowest} to {highest}, "
                    f"but the KV cache has {len(self.tensor)}"
                )
            block_stride, _, slot_stride, _ = self.tensor.stride()
            decodes.places[geometry] = torch.from_numpy(
                blocks * block_stride + offsets * slot_stride
            )
        return decodes.places[geometry]


@dataclass(eq=False)
class Heads:
    """One layer's attention settings. Layers that share a KV cache may differ in these."""

    number: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    """The ALiBi slopes, one for each head."""

    sinks: Tensor | None = None
    """Attention sinks: for each head, the score of an extra key whose value is zero."""

    chosen: Tensor | None = None
    """For sparse attention, ``[tokens, count]``: the positions that each token attends to."""

    @property
    def adjusted(self) -> bool:
        """Whether a soft cap or ALiBi changes the scores."""
        return self.soft_cap is not None or self.slopes is not None

    @cached_property
    def scoring(self) -> Tensor:
        """The scale, the soft cap or 0, and each head's ALiBi slope, as one CPU tensor."""
        slopes = [0] * self.number if self.slopes is None else self.slopes.tolist()
        values = [self.scale, self.soft_cap or 0, *slopes]
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def adjust(self, scores: Tensor, distance: Tensor) -> Tensor:
        """Apply the soft cap and ALiBi."""
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.slopes is not None:
            self.slopes = self.slopes.to(scores.device)
            scores -= self.slopes[:, None, None] * distance
        return scores


def attend_dense(query: Tensor, key: Tensor, value: Tensor, heads: Heads, call: Call) -> Tensor:
    """Compute attention over keys and values that have been gathered into dense tensors.

    Queries are ``[tokens, heads, size]``, and keys ``[requests, kv_heads, length, size]``.
    """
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


def attend_encoder(
    step: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor, heads: Heads, output: Tensor
) -> None:
    """Encoder attention: each token sees its whole request, and nothing is cached."""
    for call, keys in step.encodings(heads.window):
        by_request = (len(call.slots), -1, *key.shape[1:])
        k, v = (take_rows(x, keys).view(by_request).transpose(1, 2) for x in (key, value))
        put_rows(
            output, call.tokens, attend_dense(take_rows(query, call.tokens), k, v, heads, call)
        )


class LayoutError(Exception):
    """A kernel cannot read the cache as vLLM has laid it out."""


class Pages(ABC):
    """A layer's paged KV cache with the attention over it. An ``attention`` kernel returns one.

    It is built from vLLM's ``[blocks, kv_heads, block_size, 2 * head_size]``. A tensor on the meta
    device only describes the cache, which the kernel then allocates.
    """

    def __init__(self, cache: Tensor) -> None:
        _, self.kv_heads, self.block_size, both = cache.shape
        self.head_size = both // 2

    @abstractmethod
    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        """Store the step's keys and values."""

    @abstractmethod
    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        """Write the attention of the step's queries to ``output``."""


class TorchPages(Pages):
    """The reference attention kernel: it gathers each request's keys, and calls SDPA."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self.cache = SlotCache(cache)

    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        self.cache.write(step, key, value)

    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        calls = step.calls(heads.window)
        if len(calls) == 1 and calls[0].slots.shape[0] * calls[0].queries == output.shape[0]:
            output.copy_(self._attend(query, heads, calls[0]))
            return
        for call in calls:
            put_rows(output, call.tokens, self._attend(query[call.tokens], heads, call))

    def _attend(self, query: Tensor, heads: Heads, call: Call) -> Tensor:
        key, value = self.cache.rows(call.slots).tensor_split([query.shape[-1]], dim=-1)
        return attend_dense(query, key, value, heads, call)
