"""A stand-in for most of ``torch.cuda``, for a device whose work is done when a call returns.

Nothing here ever waits. The device adds its memory statistics.
"""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "empty_cache",
    "empty_host_cache",
    "manual_seed_all",
    "reset_peak_memory_stats",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]


class Event:
    """An event that is always complete. It records the wall-clock time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream:
    """A stream on which nothing is ever pending."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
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


def current_stream(device: object = None) -> Stream:
    """Return the only stream."""
    return _ONLY_STREAM


def stream(stream: object) -> AbstractContextManager[None]:
    """Return a context manager that does nothing."""
    return nullcontext()


def set_stream(stream: object) -> None:
    """Do nothing: there is only one stream."""


def synchronize(device: object = None) -> None:
    """Do nothing: no work is ever pending."""


def empty_cache() -> None:
    """Do nothing: there is no caching allocator."""


def empty_host_cache() -> None:
    """Do nothing: there is no cache of pinned memory."""


def reset_peak_memory_stats(device: object = None) -> None:
    """Do nothing: no peak is tracked."""


def set_device(device: object) -> None:
    """Do nothing: there is only one device."""


def manual_seed_all(seed: int) -> None:
    """Seed torch's generator."""
    torch.manual_seed(seed)
