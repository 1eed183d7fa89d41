"""A layer's KV cache, addressed by slot."""

from __future__ import annotations

from typing import Protocol

import torch

from vllm_fl.attention.plan import Step


class Cache(Protocol):
    tensor: torch.Tensor

    def write(self, step: Step, key: torch.Tensor, value: torch.Tensor) -> None: ...

    def read(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """``[requests, heads, length, size]`` keys and values for ``[requests, length]`` slots."""


class SlotCache:
    """Wraps vLLM's tensor of shape ``[blocks, kv_heads, block_size, 2 * head_size]``.

    Slot ``n`` is token ``n % block_size`` of block ``n // block_size``. The strides are vLLM's
    choice, so the flat view is used only where they allow one.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._pages = tensor.transpose(1, 2)
        self._block_size = tensor.shape[2]
        is_flat = self._pages.stride(0) == self._block_size * self._pages.stride(1)
        self._rows = self._pages.flatten(0, 1) if is_flat else None

    def write(self, step: Step, key: torch.Tensor, value: torch.Tensor) -> None:
        rows = torch.cat((key, value), dim=-1)
        if self._rows is not None:
            self._rows.index_copy_(0, step.slots, rows)
        else:
            self._pages[step.places] = rows

    def read(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._rows is not None:
            rows = self._rows.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        else:
            rows = self._pages[slots // self._block_size, slots % self._block_size]
        key, value = rows.transpose(1, 2).chunk(2, dim=-1)
        return key, value
