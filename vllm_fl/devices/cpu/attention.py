"""Attention on the CPU. In float32, decoding reads the cache where it lies."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_fl.devices.cpu import compiled
from vllm_fl.ops.attention.pages import Heads, LayoutError, TorchPages
from vllm_fl.ops.attention.plan import Step

_FEW = 8
"""Up to so many queries of a request, as with drafts, each decodes by itself."""


class InPlacePages(TorchPages):
    def __init__(self, cache: Tensor, device: torch.device) -> None:
        if cache.stride(3) != 1 or cache.dtype is not torch.float32:
            raise LayoutError("the KV cache does not keep a head's float32 values side by side")
        super().__init__(cache)
        self._decode, self._write = compiled.load("paged", self.head_size)
        self._slots = len(cache) * self.block_size
        self._layout = (self.block_size, *cache.stride()[:3])

    def write(self, step: Step, key: Tensor, value: Tensor) -> None:
        shape = (len(step.slots), self.kv_heads, self.head_size)
        if (
            key.shape == value.shape == shape
            and key.dtype is value.dtype is torch.float32
            and key.stride(2) == value.stride(2) == 1
            and step.fits(self._slots)
        ):
            sizes = (*shape, *key.stride()[:2], *value.stride()[:2], *self._layout)
            self._write(key, value, step.slots, self.cache.tensor, *sizes, work=key.numel())
        else:
            super().write(step, key, value)

    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None:
        if not self._kernel_takes(query, heads, output):
            return super().attend(step, query, heads, output)
        few = 1 if step.mm_prefix_range else _FEW
        if decodes := step.decodes(heads.window, few):
            places = self.cache.places(decodes)
            self._decode(query, self.cache.tensor, output, decodes.requests, places, heads.scoring)
        for call in step.prefills(heads.window, few):
            output[call.tokens] = self._attend(query[call.tokens], heads, call)

    def _kernel_takes(self, query: Tensor, heads: Heads, output: Tensor) -> bool:
        return (
            query.shape[1:] == output.shape[1:] == (heads.number, self.head_size)
            and query.dtype is output.dtype is torch.float32
            and query.stride(2) == output.stride(2) == 1
        )
