"""Attention on the CPU. In float32, decoding reads the cache where it lies."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from vllm_fl.devices.cpu import compiled
from vllm_fl.layers.attention import TorchAttention, TorchAttentionBackend
from vllm_fl.ops.attention.cache import SlotCache
from vllm_fl.ops.attention.plan import Step


class CPUAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[CPUAttention]:
        return CPUAttention


class CPUAttention(TorchAttention):
    def _attend_to_step(self, query: Tensor, cache: SlotCache, step: Step, output: Tensor) -> None:
        tensors = (query, cache.tensor, output)
        if not (
            self._kernel_takes(*tensors) and (attend := compiled.load("paged", self.head_size))
        ):
            return super()._attend_to_step(query, cache, step, output)
        if decodes := step.decodes(self.window):
            attend(*tensors, decodes.requests, cache.places(decodes), self._scoring)
        for call in step.prefills(self.window):
            output[call.tokens] = self._attend(query[call.tokens], cache, call)

    def _kernel_takes(self, query: Tensor, pages: Tensor, output: Tensor) -> bool:
        return (
            query.shape[1:] == output.shape[1:] == (self.num_heads, self.head_size)
            and pages.shape[1::2] == (self.num_kv_heads, 2 * self.head_size)
            and query.dtype is pages.dtype is output.dtype is torch.float32
            and query.stride(2) == pages.stride(3) == output.stride(2) == 1
        )

    @cached_property
    def _scoring(self) -> Tensor:
        slopes = [0] * self.num_heads if self.slopes is None else self.slopes.tolist()
        values = [self.scale, self.soft_cap or 0, *slopes]
        return torch.tensor(values, dtype=torch.float32, device="cpu")
