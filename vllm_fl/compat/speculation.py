"""Which forms of speculative decoding run without vLLM's kernels."""

from __future__ import annotations

from typing import Any


def check_config(vllm_config: Any, device: str) -> None:
    pass
