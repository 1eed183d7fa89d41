"""A layer's KV cache, addressed by slot."""

from __future__ import annotations

import torch

from vllm_fl.ops.attention.plan import Decodes, Step


class SlotCache:
    """Wraps vLLM's tensor of shape ``[blocks, kv_heads, block_size, 2 * head_size]``.

    Slot ``n`` is token ``n % block_size`` of block ``n // block_size``. The strides are vLLM's
    choice, so the flat view is used only where they allow one.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._pages = tensor.transpose(1, 2)
        self._block_size, self._geometry = tensor.shape[2], (tensor.shape, tensor.stride())
        is_flat = self._pages.stride(0) == self._block_size * self._pages.stride(1)
        self._rows = self._pages.flatten(0, 1) if is_flat else None

    def write(self, step: Step, key: torch.Tensor, value: torch.Tensor) -> None:
        rows = torch.cat((key, value), dim=-1)
        if self._rows is not None:
            self._rows.index_copy_(0, step.slots, rows)
        else:
            self._pages[step.places] = rows

    def rows(self, slots: torch.Tensor) -> torch.Tensor:
        """``[requests, heads, length, width]`` for ``[requests, length]`` slots."""
        if self._rows is not None:
            rows = torch.unflatten(self._rows.index_select(0, slots.flatten()), 0, slots.shape)
        else:
            rows = self._pages[slots // self._block_size, slots % self._block_size]
        return rows.transpose(1, 2)

    def places(self, decodes: Decodes) -> torch.Tensor:
        """How many values into the tensor each key lies. A kernel may read there unchecked."""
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
