"""Host memory belongs to no stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def record_stream(original: Callable[[Tensor, Any], None], self: Tensor, stream: Any) -> None:
    if not self.is_cpu:
        original(self, stream)
