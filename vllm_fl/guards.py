"""Guards for patch declarations. They import neither vLLM nor torch, and need no facts."""

from __future__ import annotations

from patchkit import Context, Skip
from vllm_fl import _selection


def active(context: Context) -> bool | Skip:
    """Our platform drives vLLM."""
    return _on_device("ascend", "cuda", "cpu")


def on_cpu(context: Context) -> bool | Skip:
    return _on_device("cpu")


def off_cuda(context: Context) -> bool | Skip:
    return _on_device("ascend", "cpu")


def _on_device(*wanted: str) -> bool | Skip:
    selection = _selection.current()
    if selection.device is None:
        return Skip(f"vllm-fl is not the active platform: {selection.reason}")
    if selection.device not in wanted:
        return Skip(f"it is for {' and '.join(wanted)}, and the device is {selection.device}")
    return True
