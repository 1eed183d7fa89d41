"""A KV cache that one query per request can attend to without a copy being made of it.

``embedding_bag`` sums chosen rows of a table, each times its weight, and on the CPU does so at the
speed of memory. The result of attention is such a sum, of values. With a block's keys stored as
columns, so are that block's scores: the sum of its rows, each times one feature of the query.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_fl.attention.plan import Call, Step


class _Bags(NamedTuple):
    rows: Tensor
    bounds: Tensor


@dataclass(frozen=True)
class Lookup:
    """A call of decodes, widened to whole blocks."""

    keys: _Bags
    values: _Bags
    distance: Tensor
    """``[requests, 1, 1, keys]``: the query's position minus a key's."""

    hidden: Tensor


class ColumnCache:
    """Rearranges the inside of each block. vLLM only ever moves blocks whole."""

    @staticmethod
    def fits(tensor: Tensor) -> bool:
        _, _, block_size, width = tensor.shape
        is_dense = tensor[0].is_contiguous() or tensor[0].transpose(0, 1).is_contiguous()
        return is_dense and not (tensor.stride(0) % block_size or tensor.stride(0) % (width // 2))

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        blocks, heads, block_size, width = tensor.shape
        size, stride = width // 2, tensor.stride(0)
        self._geometry = (heads, block_size, size, stride)
        slab = block_size * size
        halves = tensor.as_strided((blocks, heads, 2, slab), (stride, 2 * slab, slab, 1))
        # Both are [blocks, block_size, heads, size].
        self._keys = halves[:, :, 0].unflatten(2, (size, block_size)).permute(0, 3, 1, 2)
        self._values = halves[:, :, 1].unflatten(2, (block_size, size)).transpose(1, 2)
        memory = tensor.as_strided(((blocks - 1) * stride + 2 * heads * slab,), (1,))
        self._key_rows, self._value_rows = memory.view(-1, block_size), memory.view(-1, size)

    def write(self, step: Step, key: Tensor, value: Tensor) -> None:
        self._keys.index_put_(step.places, key)
        self._values.index_put_(step.places, value)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        block_size = self._geometry[1]
        places = (slots // block_size, slots % block_size)
        key, value = (half[places].contiguous() for half in (self._keys, self._values))
        return key.transpose(1, 2), value.transpose(1, 2)

    def lookup(self, call: Call, query_heads: int) -> Lookup:
        key = (query_heads, self._geometry)
        if key not in call.derived:
            call.derived[key] = self._plan(call, query_heads)
        found: Lookup = call.derived[key]
        return found

    def scores(self, lookup: Lookup, query: Tensor, scale: float) -> Tensor:
        """``[requests, heads, 1, keys]``; a hidden key's may be anything."""
        requests, heads, size = query.shape
        blocks = lookup.hidden.shape[-1] // self._geometry[1]
        weights = query.unsqueeze(2).expand(requests, heads, blocks, size) * scale
        return _sum(self._key_rows, lookup.keys, weights).view(requests, heads, 1, -1)

    def mix(self, lookup: Lookup, weights: Tensor) -> Tensor:
        """``[requests, heads, size]``"""
        return _sum(self._value_rows, lookup.values, weights).view(*weights.shape[:2], -1)

    def _plan(self, call: Call, query_heads: int) -> Lookup:
        heads, block_size, size, stride = self._geometry
        lead = call.slots[:, :1] % block_size  # a window starts in the middle of a block
        last = call.distance[:, 0, 0, :1]
        width = (int((lead + last).max()) // block_size + 1) * block_size
        place = torch.arange(width) - lead
        # Padding repeats a visible key: a stale value might be a NaN, which no weight hides.
        slots = call.slots.gather(1, place.clamp(0, call.slots.shape[1] - 1))[:, None]

        head = torch.arange(query_heads)[:, None] // (query_heads // heads)
        start = slots // block_size * stride + head * (2 * block_size * size)
        key_rows = start[:, :, ::block_size, None] // block_size + torch.arange(size)
        value_rows = start // size + (block_size + slots % block_size)
        distance = (last - place)[:, None, None]
        hidden = (distance < 0) | (place < 0)[:, None, None]
        return Lookup(_bags(key_rows), _bags(value_rows), distance, hidden)


def _bags(rows: Tensor) -> _Bags:
    return _Bags(rows.flatten(), torch.arange(0, rows.numel() + 1, rows.shape[-1]))


def _sum(table: Tensor, bags: _Bags, weights: Tensor) -> Tensor:
    return torch.embedding_bag(
        table, *bags, per_sample_weights=weights.reshape(-1), include_last_offset=True
    )[0]
