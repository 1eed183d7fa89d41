"""Buffers for tensors on their way."""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress

import torch

_SMALL = 1 << 16


class Buffers:
    """Hands a piece of host memory out again once its last tensor has gone.

    vLLM keeps a layer's tensors until it has them all, so no single buffer can be reused. And
    malloc returns large blocks to the kernel, whose page faults then take longer than the copy.
    An accelerator's allocator does all this itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[mmap.mmap] = []

    def take(self, nbytes: int) -> torch.Tensor:
        if self._device.type != "cpu" or nbytes < _SMALL:
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        pages = min((p for p in self._free if len(p) >= nbytes), key=len, default=None)
        if pages is not None:
            self._free.remove(pages)
        else:
            del self._free[:1]  # too small, and so the pool grows only with what is in use
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        loan = memoryview(pages)[:nbytes]
        weakref.finalize(loan, self._free.append, pages)
        return torch.frombuffer(loan, dtype=torch.uint8)

    def rest(self) -> None:
        """Between updates: the kernel may take the free memory whenever it has a use for it."""
        with suppress(AttributeError, OSError):
            for pages in self._free:
                pages.madvise(mmap.MADV_FREE)
