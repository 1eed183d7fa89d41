"""Attention on the CPU. In float32, decoding reads the cache where it lies."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_fl.devices.cpu import compiled
from vllm_fl.ops.attention.pages import Heads, LayoutError, Repeat, TorchPages
from vllm_fl.ops.attention.plan import Step

_FEW = 8
"""Up to so many queries of a request, as with drafts, each decodes by itself."""


class InPlacePages(TorchPages):
    def __init__(self, cache: Tensor, device: torch.device) -> None:
        if cache.stride(3) != 1 or cache.dtype is not torch.float32:
            raise LayoutError("the KV cache does not keep a head's float32 values side by side")
        super().__init__(cache)
        self._attender, self._write = compiled.load("paged", self.head_size)
        self._slots = len(cache) * self.block_size
        self._layout = (self.block_size, *cache.stride()[:3])

    def write(self, step: Step, key: Tensor, value: Tensor) -> None:
        write = self._writer(len(step.slots), key, value)
        if write and step.fits(self._slots):
            write(step.slots)
        else:
            super().write(step, key, value)

    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None:
        if not self._kernel_takes(query, heads, output):
            return super().attend(step, query, heads, output)
        few = 1 if step.mm_prefix_range else _FEW
        if decodes := step.decodes(heads.window, few):
            attend = self._attender(query, self.cache.tensor, output, heads.scoring)
            attend(decodes.requests, self.cache.places(decodes))
        for call in step.prefills(heads.window, few):
            output[call.tokens] = self._attend(query[call.tokens], heads, call)

    def repeater(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Heads, output: Tensor
    ) -> Repeat | None:
        tokens, window = len(output), heads.window
        write = self._writer(tokens, key, value)
        if not (write and self._kernel_takes(query, heads, output)):
            return None
        attend = self._attender(query, self.cache.tensor, output, heads.scoring)

        def repeat(step: Step) -> bool:
            if (
                step.query_starts[-1] != tokens
                or step.mm_prefix_range
                or not step.fits(self._slots)
                or step.prefills(window, _FEW)
                or not (decodes := step.decodes(window, _FEW))
            ):
                return False
            write(step.slots)
            attend(decodes.requests, self.cache.places(decodes))
            return True

        return repeat

    def _writer(self, tokens: int, key: Tensor, value: Tensor) -> Callable[[Tensor], None] | None:
        """Takes the slots. ``None`` where our kernel does not take these tensors."""
        shape = (tokens, self.kv_heads, self.head_size)
        if not (
            key.shape == value.shape == shape
            and key.dtype is value.dtype is torch.float32
            and key.stride(2) == value.stride(2) == 1
        ):
            return None
        sizes, work = (*shape, *key.stride()[:2], *value.stride()[:2], *self._layout), key.numel()
        return lambda slots: self._write(key, value, slots, self.cache.tensor, *sizes, work=work)

    def _kernel_takes(self, query: Tensor, heads: Heads, output: Tensor) -> bool:
        return (
            query.shape[1:] == output.shape[1:] == (heads.number, self.head_size)
            and query.dtype is output.dtype is torch.float32
            and query.stride(2) == output.stride(2) == 1
        )
