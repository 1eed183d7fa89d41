"""The chip's counterpart of ``torch.cuda``. A real vendor's torch extension has one already."""

from typing import Any

from vllm_fl.device.synchronous import *  # noqa: F403

MEMORY = 2**30


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return MEMORY, MEMORY


def memory_allocated(device: Any = None) -> int:
    return 0  # the chip keeps no account


max_memory_allocated = memory_reserved = memory_allocated


def memory_stats(device: Any = None) -> dict[str, int]:
    return {"allocated_bytes.all.current": 0, "allocated_bytes.all.peak": 0}
