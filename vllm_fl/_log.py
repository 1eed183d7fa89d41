"""Logging helpers. vLLM runs most hooks several times, so each line is logged once per process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Timer

from patchkit import get_logger

SLOW_SECONDS = 10.0


@cache
def info_once(message: str) -> None:
    """Log a message at INFO level, unless this process has logged it before."""
    get_logger("vllm_fl").info(message)


@cache
def warning_once(message: str) -> None:
    """Log a warning, unless this process has logged it before."""
    get_logger("vllm_fl").warning(message)


@contextmanager
def announced_if_slow(doing: str) -> Iterator[None]:
    """Log what a step of the start is doing, if it has not ended after ``SLOW_SECONDS``."""
    timer = Timer(SLOW_SECONDS, info_once, [f"still {doing}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
