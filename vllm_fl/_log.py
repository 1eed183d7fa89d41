"""Our log lines. vLLM runs most hooks several times, so each line is said once per process."""

from __future__ import annotations

from functools import cache

from patchkit import get_logger


@cache
def info_once(message: str) -> None:
    get_logger("vllm_fl").info(message)


@cache
def warning_once(message: str) -> None:
    get_logger("vllm_fl").warning(message)
