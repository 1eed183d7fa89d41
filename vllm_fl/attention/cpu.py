"""Attention on the CPU. In float32, decoding reads the cache where it lies."""

from __future__ import annotations

import torch

from vllm_fl.attention.backend import TorchAttention, TorchAttentionBackend
from vllm_fl.attention.cache import Cache
from vllm_fl.attention.columns import ColumnCache
from vllm_fl.attention.plan import Call


class CPUAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[CPUAttention]:
        return CPUAttention


class CPUAttention(TorchAttention):
    def _open(self, tensor: torch.Tensor) -> Cache:
        # In half precision the sums would round the scores, which torch's attention does not.
        if tensor.dtype == torch.float32 and ColumnCache.fits(tensor):
            return ColumnCache(tensor)
        return super()._open(tensor)

    def _attend(self, query: torch.Tensor, cache: Cache, call: Call) -> torch.Tensor:
        if call.queries > 1 or not isinstance(cache, ColumnCache):
            return super()._attend(query, cache, call)
        lookup = cache.lookup(call, self.num_heads)
        scores = self._adjust(cache.scores(lookup, query, self.scale), lookup.distance)
        return cache.mix(lookup, scores.masked_fill_(lookup.hidden, -torch.inf).softmax(dim=-1))
