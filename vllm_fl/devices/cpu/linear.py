"""Chooses the fastest float32 product for each call.

All of them read the parameter itself. So no memory goes to a packed copy, and a weight update
cannot leave one stale.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.cpu import compiled
from vllm_fl.ops import Spec

_SMALL_WEIGHT = 2**16
# Up to here a product waits for memory; beyond, for arithmetic.
_NARROW_TOKENS = 7
# The wide kernel is shaped for AVX2. Elsewhere it runs only while the reading of weights counts.
_WIDE_TOKENS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX2" else 64
# On AMD's processors torch's default, MKL, barely gains from threads. Other processors are
# unmeasured, and the oneDNN of torch 2.11 corrupts the heap when a signal interrupts this product.
_USE_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and torch.__version__ >= (2, 14)  # type: ignore[operator]
)


def limits(spec: Spec) -> str | None:
    if spec["rows"] * spec["columns"] < _SMALL_WEIGHT:
        return "gains nothing on so small a weight"
    lack = compiled.lack()
    return None if _USE_ONEDNN else lack


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # vLLM's parameters would run Python for each attribute that is read.
    with torch._C.DisableTorchFunctionSubclass():
        if not _is_plain(x, weight):
            return F.linear(x, weight, bias)
        rows, size = weight.shape
        if kernel := _kernel(x.numel() // size, rows):
            y = kernel(x.contiguous(), weight, rows, size)
            return y if bias is None else y.add_(bias)
        if _USE_ONEDNN:
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)


def _kernel(tokens: int, rows: int) -> Callable[..., Tensor] | None:
    kernel: Callable[..., Tensor] | None = None
    if tokens <= _NARROW_TOKENS:
        kernel = compiled.load("narrow", rows)
    if kernel is None and tokens <= _WIDE_TOKENS:
        kernel = compiled.load("wide", rows)
    return kernel


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    return bool(
        weight.numel() >= _SMALL_WEIGHT
        and x.dtype is weight.dtype is torch.float32
        and x.is_cpu
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.shape[1:] == x.shape[-1:]
        and x.numel()
    )
