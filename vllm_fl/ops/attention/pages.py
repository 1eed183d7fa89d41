"""A layer's KV cache with the attention over it: what a kernel of ``attention`` gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from vllm_fl.ops.attention import dense
from vllm_fl.ops.attention.cache import SlotCache
from vllm_fl.ops.attention.dense import Heads
from vllm_fl.ops.attention.plan import Call, Step, put_rows

__all__ = ["Heads", "LayoutError", "Pages", "Repeat", "TorchPages"]

Repeat = Callable[[Step], bool]
"""Writes and attends, or else does nothing and gives ``False``."""


class LayoutError(Exception):
    """A kernel cannot read the cache as vLLM has laid it out."""


class Pages(ABC):
    """Built from vLLM's ``[blocks, kv_heads, block_size, 2 * head_size]``.

    A tensor on the meta device only describes the cache, which the kernel then allocates.
    """

    def __init__(self, cache: Tensor) -> None:
        _, self.kv_heads, self.block_size, both = cache.shape
        self.head_size = both // 2

    @abstractmethod
    def write(self, step: Step, key: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None: ...

    def repeater(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Heads, output: Tensor
    ) -> Repeat | None:
        """For tensors that serve step after step, and so need to be checked only once."""
        return None


class TorchPages(Pages):
    """The reference."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self.cache = SlotCache(cache)

    def write(self, step: Step, key: Tensor, value: Tensor) -> None:
        self.cache.write(step, key, value)

    def attend(self, step: Step, query: Tensor, heads: Heads, output: Tensor) -> None:
        calls = step.calls(heads.window)
        if len(calls) == 1 and calls[0].slots.shape[0] * calls[0].queries == output.shape[0]:
            output.copy_(self._attend(query, heads, calls[0]))
            return
        for call in calls:
            put_rows(output, call.tokens, self._attend(query[call.tokens], heads, call))

    def _attend(self, query: Tensor, heads: Heads, call: Call) -> Tensor:
        key, value = self.cache.rows(call.slots).tensor_split([query.shape[-1]], dim=-1)
        return dense.attend(query, key, value, heads, call)
