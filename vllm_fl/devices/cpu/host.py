"""The host as this process may use it: its processor, its memory, and its C runtime."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import platform
import re
from functools import cache
from pathlib import Path

import psutil
import torch

from vllm_fl import settings
from vllm_fl._log import warning_once

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic for page cache that the kernel can take back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def memory(cgroup: Path = _CGROUP) -> tuple[int, int]:
    """Return the free and total bytes of memory, within the container's limit."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for limit_file, usage_file, cache_key in _MEMORY_FILES:
        limit, usage = _numbers(cgroup / limit_file), _numbers(cgroup / usage_file)
        if limit and usage:
            stats = _words((cgroup / limit_file).with_name("memory.stat"))
            cache = int(stats[stats.index(cache_key) + 1]) if cache_key in stats else 0
            free, total = min(free, limit[0] - usage[0] + cache), min(total, limit[0])
    return max(free, 0), total


def cores(cgroup: Path = _CGROUP) -> int:
    """Return the usable physical cores, within the container's quota.

    Hyperthreads slow a GEMM down.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {tuple(_words(Path(siblings.format(cpu)))) or cpu for cpu in allowed}
    count = len(physical) or os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2:
        count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def processor() -> str:
    """Return the processor's model name and vector instruction set."""
    named = re.search(r"model name : (.+?) stepping", " ".join(_words(Path("/proc/cpuinfo"))))
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{named[1] if named else f'{platform.machine()} CPU'} ({vectors})"


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """The file's numbers; none where it is absent or says ``max`` or ``-1``."""
    words = _words(path)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MIB = 2**20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """Have glibc keep freed memory, so that each layer's tensors do not fault in page by page.

    Allocator settings from the environment are left alone.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc." in tunables or any(name in os.environ for name in _VARIABLES):
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    # An older glibc refuses more than 32 MiB.
    if mallopt(_MMAP_THRESHOLD, 128 * _MIB) or mallopt(_MMAP_THRESHOLD, 32 * _MIB):
        mallopt(_TRIM_THRESHOLD, 512 * _MIB)


def _advise(address: int, size: int, advice: int) -> bool:
    """Call ``madvise`` on the whole pages of an address range. Returns whether that worked."""
    start, stop = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    place, length = start * mmap.PAGESIZE, max(stop - start, 0) * mmap.PAGESIZE
    libc = ctypes.CDLL(None, use_errno=True)
    return not libc.madvise(ctypes.c_void_p(place), ctypes.c_size_t(length), advice)


def use_huge_pages(address: int, size: int) -> None:
    """Ask Linux for transparent huge pages in an address range."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(address, size, mmap.MADV_HUGEPAGE)


def drop_pages(address: int, size: int) -> None:
    """Give the whole pages of an address range back to the OS, whichever allocator owns them."""
    if not _advise(address, size, mmap.MADV_DONTNEED):
        warning_once(f"sleep mode cannot release memory: {os.strerror(ctypes.get_errno())}")


def trim() -> None:
    """Give glibc's free memory back to the kernel."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


_PAUSE_HARD = 2


@cache
def make_fork_safe() -> None:
    """Release GNU OpenMP's threads before a fork, or the child waits for them forever.

    Both processes start new threads when they next need them.
    """
    try:
        release = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        settings.SPAWN.apply()
    else:
        os.register_at_fork(before=lambda: release(_PAUSE_HARD))
