"""The CPU's ``attention`` kernel. In float32, it reads the paged KV cache in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.devices.cpu import jit
from vllm_fl.ops.attention.metadata import AttentionMetadata, Call, Decodes
from vllm_fl.ops.attention.pages import Heads, LayoutError, TorchPages

_NO_WINDOW = 2**30
_FEW = 8
"""A request with at most this many queries, as in speculative decoding, uses the decode kernel."""


class InPlacePages(TorchPages):
    """A float32 KV cache with numba kernels. Prefills with adjusted scores use the reference."""

    def __init__(self, cache: Tensor, device: torch.device) -> None:
        if cache.stride(3) != 1 or cache.dtype is not torch.float32:
            raise LayoutError("the KV cache does not keep a head's float32 values side by side")
        super().__init__(cache)
        self._decode, self._write = jit.load("paged_attention", self.head_size)
        self._slots = len(cache) * self.block_size
        self._layout = (self.block_size, *cache.stride()[:3])

    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        if self._takes_keys(key, value) and len(key) == len(step.slots) and step.fits(self._slots):
            self._write(*self._write_arguments(key, value), step.slots, work=key.numel())
        else:
            super().write(step, key, value)

    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        if not self._takes_queries(query, heads, output):
            return super().attend(step, query, heads, output)
        few = 1 if step.mm_prefix_range else _FEW
        if decodes := step.decodes(heads.window, few):
            self._decode(*self._arguments(query, heads, output), *self._keys_of(decodes))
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
        places = self.cache.places(step.prepared[key])
        jit.load("flash_attention")(
            *self._arguments(query, heads, output),
            *(
                len(query),
                self.head_size,
                places,
                len(places),
                min(heads.window or _NO_WINDOW, _NO_WINDOW),
            ),
        )

    def bind(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Heads, output: Tensor
    ) -> Callable[[AttentionMetadata], bool] | None:
        """Return ``write`` and ``attend`` on a CPU graph's buffers, with the checks done once.

        The call handles only a decode step, and returns whether this was one.
        """
        from vllm_fl.devices.cpu.openmp import pack  # which needs numba

        if not (self._takes_keys(key, value) and self._takes_queries(query, heads, output)):
            return None
        write = self._write.bind(*self._write_arguments(key, value), work=key.numel())
        decode = self._decode.bind(*self._arguments(query, heads, output))
        tokens, cache_key = len(query), f"{heads.window} {self._slots} {self._layout} {len(query)}"

        def prepare(step: AttentionMetadata) -> tuple[bytes, bytes] | None:
            is_whole = len(step.slots) == tokens and step.fits(self._slots)
            if not is_whole or step.mm_prefix_range or step.prefills(heads.window, _FEW):
                return None
            decodes = step.decodes(heads.window, _FEW)
            return (pack(step.slots), pack(*self._keys_of(decodes))) if decodes else None

        def run(step: AttentionMetadata) -> bool:
            if cache_key not in step.prepared:
                step.prepared[cache_key] = prepare(step)
            if packed := step.prepared[cache_key]:
                write(packed[0])
                decode(packed[1])
            return bool(packed)

        return run

    def _write_arguments(self, key: Tensor, value: Tensor) -> tuple[Any, ...]:
        strides = (*key.stride()[:2], *value.stride()[:2])
        return key, value, self.cache.tensor, *key.shape, *strides, *self._layout

    def _arguments(self, query: Tensor, heads: Heads, output: Tensor) -> tuple[Any, ...]:
        return (
            *(query, *query.stride()[:2]),
            *(output, *output.stride()[:2]),
            *(self.cache.tensor, self._layout[2], heads.number // self.kv_heads),
            *(heads.scoring, heads.number),
        )

    def _keys_of(self, decodes: Decodes) -> tuple[Any, ...]:
        places = self.cache.places(decodes)
        return decodes.requests, decodes.requests.shape[0], places, places.shape[0]

    def _takes_keys(self, key: Tensor, value: Tensor) -> bool:
        return (
            key.shape == value.shape == (key.shape[0], self.kv_heads, self.head_size)
            and key.dtype is value.dtype is torch.float32
            and key.stride(2) == value.stride(2) == 1
        )

    def _takes_queries(self, query: Tensor, heads: Heads, output: Tensor) -> bool:
        return (
            query.shape[1:] == output.shape[1:] == (heads.number, self.head_size)
            and query.dtype is output.dtype is torch.float32
            and query.stride(2) == output.stride(2) == 1
        )
