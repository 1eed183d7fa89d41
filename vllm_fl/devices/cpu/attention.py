"""The CPU's ``attention`` kernel. In float32, it reads the paged KV cache in place."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_fl.devices.cpu import jit
from vllm_fl.ops.attention.metadata import AttentionMetadata, Call, Decodes
from vllm_fl.ops.attention.pages import Heads, LayoutError, TorchPages

_ALL = 2**30
_FEW = 8
"""A request with at most this many queries, as in speculative decoding, uses the decode kernel."""


class InPlacePages(TorchPages):
    """A float32 KV cache with numba kernels. Prefills with adjusted scores use the reference."""

    def __init__(self, cache: Tensor, device: torch.device) -> None:
        if cache.stride(3) != 1 or cache.dtype is not torch.float32:
            raise LayoutError("the KV cache does not keep a head's float32 values side by side")
        super().__init__(cache)
        self._attender, self._write = jit.load("paged_attention", self.head_size)
        self._slots = len(cache) * self.block_size
        self._layout = (self.block_size, *cache.stride()[:3])

    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        shape = (len(step.slots), self.kv_heads, self.head_size)
        if not (
            key.shape == value.shape == shape
            and key.dtype is value.dtype is torch.float32
            and key.stride(2) == value.stride(2) == 1
            and step.fits(self._slots)
        ):
            return super().write(step, key, value)
        sizes = (*shape, *key.stride()[:2], *value.stride()[:2], *self._layout)
        self._write(key, value, step.slots, self.cache.tensor, *sizes, work=key.numel())

    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        if not self._kernel_takes(query, heads, output):
            return super().attend(step, query, heads, output)
        few = 1 if step.mm_prefix_range else _FEW
        if decodes := step.decodes(heads.window, few):
            attend = self._attender(query, self.cache.tensor, output, heads.scoring)
            attend(decodes.requests, self.cache.places(decodes))
        for call in step.prefills(heads.window, few):
            if step.mm_prefix_range or heads.adjusted or self.head_size % 8:
                output[call.tokens] = self._attend(query[call.tokens], heads, call)
            else:
                self._prefill(step, call, query[call.tokens], heads, output[call.tokens])

    def _prefill(
        self, step: AttentionMetadata, call: Call, query: Tensor, heads: Heads, output: Tensor
    ) -> None:
        if (key := (__name__, id(call))) not in step.prepared:
            step.prepared[key] = Decodes(
                call.slots, *divmod(call.slots[0].numpy(), self.block_size)
            )
        places, cache = self.cache.places(step.prepared[key]), self.cache.tensor
        jit.load("flash_attention")(
            *(query, *query.stride()[:2]),
            *(output, *output.stride()[:2], *query.shape),
            *(cache, cache.stride(1), heads.number // self.kv_heads),
            *(places, len(places), heads.scoring, min(heads.window or _ALL, _ALL)),
        )

    def _kernel_takes(self, query: Tensor, heads: Heads, output: Tensor) -> bool:
        return (
            query.shape[1:] == output.shape[1:] == (heads.number, self.head_size)
            and query.dtype is output.dtype is torch.float32
            and query.stride(2) == output.stride(2) == 1
        )
