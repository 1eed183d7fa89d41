"""The CPU's counterpart of ``torch.cuda``."""

from __future__ import annotations

import psutil

from vllm_fl.device.synchronous import *  # noqa: F403
from vllm_fl.devices.cpu import host


def mem_get_info(device: object = None) -> tuple[int, int]:
    """Return the free and total bytes of memory."""
    return host.memory()


def memory_reserved(device: object = None) -> int:
    """Return the process's resident size: torch keeps no account of host memory."""
    return int(psutil.Process().memory_info().rss)


memory_allocated = max_memory_allocated = memory_reserved


def memory_stats(device: object = None) -> dict[str, int]:
    """Return the resident size under the keys that vLLM reads."""
    resident = memory_reserved()
    return {"allocated_bytes.all.current": resident, "allocated_bytes.all.peak": resident}
