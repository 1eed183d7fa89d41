"""Logging helpers. vLLM runs most hooks several times, so each line is logged once per process."""

from __future__ import annotations

from functools import cache

from patchkit import get_logger


@cache
def info_once(message: str) -> None:
    """Log a message at INFO level, unless this process has logged it before."""
    get_logger("vllm_fl").info(message)


@cache
def warning_once(message: str) -> None:
    """Log a warning, unless this process has logged it before."""
    get_logger("vllm_fl").warning(message)
