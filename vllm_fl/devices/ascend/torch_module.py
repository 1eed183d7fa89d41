"""Ascend's ``torch.cuda`` counterpart: ``torch.npu``, with an event that takes CUDA's arguments."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu


class Event(torch_npu.npu.Event):
    """torch_npu's event, accepting the arguments of ``torch.cuda.Event`` and ``torch.Event``."""

    def __new__(cls, *args: Any, device: Any = None, external: bool = False, **kwargs: Any) -> Any:
        # An event belongs to the device that records it, and `external` matters only in a graph.
        return super().__new__(cls, *args, **kwargs)

    def record(self, stream: Any = None) -> None:
        super().record(_own(stream))

    def wait(self, stream: Any = None) -> None:
        super().wait(_own(stream))


def _own(stream: Any) -> Any:
    """Convert a stream to torch_npu's class. It aborts the process on any other object."""
    if stream is None or isinstance(stream, torch_npu.npu.Stream):
        return stream
    if not (isinstance(stream, torch._C.Stream) and stream.device.type == "npu"):
        raise TypeError(f"an NPU's event takes an NPU's stream, not {stream!r}")
    place = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return torch_npu.npu.Stream(**place)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch_npu.npu, "host_empty_cache" if name == "empty_host_cache" else name)
