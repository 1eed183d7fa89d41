"""Guards for patch declarations. They import neither vLLM nor torch, and need no facts."""

from __future__ import annotations

from patchkit import Context, Skip
from vllm_fl import _selection

OWN_VARIABLES = (
    "VLLM_VERSION",
    "VLLM_FL_PLATFORM",
    "VLLM_FL_PREFER",
    "VLLM_FL_PER_OP",
    "VLLM_FL_STRICT",
    "VLLM_FL_TRIAL",
    "VLLM_FL_FLAGOS_WHITELIST",
    "VLLM_FL_FLAGOS_BLACKLIST",
)
"""Ours among the ``VLLM_*`` variables, which vLLM must be told about."""


def active(context: Context) -> bool | Skip:
    """Our platform drives vLLM."""
    return _on_device("ascend", "cuda", "cpu")


def on_cpu(context: Context) -> bool | Skip:
    return _on_device("cpu")


def on_ascend(context: Context) -> bool | Skip:
    return _on_device("ascend")


def off_cuda(context: Context) -> bool | Skip:
    return _on_device("ascend", "cpu")


def without_vllm_kernels(context: Context) -> bool | Skip:
    if _selection.current().keeps_vllm_kernels:
        return Skip("vLLM's own CUDA kernels are in use")
    return active(context)


def on_cuda_without_kernels(context: Context) -> bool | Skip:
    return _on_device("cuda") and without_vllm_kernels(context)


def _on_device(*wanted: str) -> bool | Skip:
    selection = _selection.current()
    if selection.device is None:
        return Skip(f"vllm-fl is not the active platform: {selection.reason}")
    if selection.device not in wanted:
        return Skip(f"it is for {' and '.join(wanted)}, and the device is {selection.device}")
    return True
