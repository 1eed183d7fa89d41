"""The processor and memory that this process may use, container limits included."""

from __future__ import annotations

import math
import os
import platform
import re
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic for page cache that the kernel can take back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def memory(cgroup: Path = _CGROUP) -> tuple[int, int]:
    """Free and total bytes."""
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
    """One thread per physical core: a second one slows matrix products down."""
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


def has_fast_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_words(Path("/proc/cpuinfo")))


def processor() -> str:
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
