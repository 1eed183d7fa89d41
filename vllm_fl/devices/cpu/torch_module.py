"""The CPU's counterpart of ``torch.cuda``. Work there is synchronous, so nothing ever waits."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil

from vllm_fl.devices.cpu import host


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


_ONLY_STREAM = Stream()


def current_stream(device: Any = None) -> Stream:
    return _ONLY_STREAM


def stream(stream: Any) -> AbstractContextManager[None]:
    return nullcontext()


def set_stream(stream: Any) -> None:
    pass


def synchronize(device: Any = None) -> None:
    pass


def empty_cache() -> None:
    pass


def empty_host_cache() -> None:
    pass


def reset_peak_memory_stats(device: Any = None) -> None:
    pass


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return host.memory()


def memory_reserved(device: Any = None) -> int:
    """The process's resident size: torch keeps no account of host memory."""
    return int(psutil.Process().memory_info().rss)


max_memory_allocated = memory_reserved


def memory_stats(device: Any = None) -> dict[str, int]:
    resident = memory_reserved()
    return {"allocated_bytes.all.current": resident, "allocated_bytes.all.peak": resident}
