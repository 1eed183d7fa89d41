"""What the platform and the worker need to know about a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch


class Device(ABC):
    type: str
    """torch's name for it."""

    dispatch_key: str
    collectives: str
    """The ``torch.distributed`` backend."""

    @property
    @abstractmethod
    def module(self) -> Any:
        """Its counterpart of ``torch.cuda``: streams, events and memory statistics."""

    @abstractmethod
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes that ``dtype=auto`` may pick, the preferred one first."""

    @abstractmethod
    def name(self, index: int = 0) -> str: ...

    @abstractmethod
    def activate(self, local_rank: int, vllm_config: Any) -> torch.device:
        """Bind this process to its share of the machine."""

    def kv_cache_bytes(self, vllm_config: Any) -> int | None:
        """The size of the KV cache, or ``None`` to let vLLM profile the device's memory."""
        return None
