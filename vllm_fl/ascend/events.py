"""torch_npu's event, taking the arguments of the two that it stands in for."""

from __future__ import annotations

from typing import Any

import torch_npu


class Event(torch_npu.npu.Event):
    def __new__(cls, *args: Any, device: Any = None, external: bool = False, **kwargs: Any) -> Any:
        # An event belongs to the device that records it, and `external` matters only in a graph.
        return super().__new__(cls, *args, **kwargs)
