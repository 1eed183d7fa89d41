"""Keeps the memory of one layer's tensors for the next layer's, and gives it back for a sleep."""

from __future__ import annotations

import ctypes
import mmap
import os

from vllm_fl._log import warning_once

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MIB = 2**20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next one faults in page by page.

    Whoever has tuned the allocator through the environment keeps their settings.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc." in tunables or any(name in os.environ for name in _VARIABLES):
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    # An older glibc refuses more than 32 MiB.
    if mallopt(_MMAP_THRESHOLD, 128 * _MIB) or mallopt(_MMAP_THRESHOLD, 32 * _MIB):
        mallopt(_TRIM_THRESHOLD, 512 * _MIB)


def drop_pages(address: int, size: int) -> None:
    """The whole pages of that range then take no memory, whichever allocator they came from."""
    start, stop = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    if start < stop:
        place, length = start * mmap.PAGESIZE, (stop - start) * mmap.PAGESIZE
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.madvise(ctypes.c_void_p(place), ctypes.c_size_t(length), mmap.MADV_DONTNEED):
            warning_once(f"sleep mode cannot release memory: {os.strerror(ctypes.get_errno())}")


def trim() -> None:
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)
