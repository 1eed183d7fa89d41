"""Chooses the fastest float32 product for each call.

All of them read the parameter itself. So no memory goes to a packed copy, and a weight update
cannot leave one stale.
"""

from __future__ import annotations

import platform
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl._log import info_once

_SMALL_WEIGHT = 2**16
# Beyond these, arithmetic counts for more than memory, or the tokens no longer stay in the cache.
_NARROW_TOKENS, _NARROW_VALUES = 32, 2**17
# On AMD's processors torch's default, MKL, barely gains from threads. Other processors are
# unmeasured, and the oneDNN of torch 2.11 corrupts the heap when a signal interrupts this product.
_USE_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and torch.__version__ >= (2, 14)
)


def gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.vllm_fl.cpu_linear(x, weight, bias)
    return _linear(x, weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # vLLM's parameters would run Python for each attribute that is read.
    with torch._C.DisableTorchFunctionSubclass():
        if not _is_plain(x, weight):
            return F.linear(x, weight, bias)
        rows, size = weight.shape
        is_narrow = x.numel() <= min(_NARROW_TOKENS * size, _NARROW_VALUES)
        if is_narrow and (narrow := _narrow()) and rows % narrow.ROWS == 0:
            y = narrow.product(x.contiguous(), weight, rows, size)
            return y if bias is None else y.add_(bias)
        if _USE_ONEDNN:
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)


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


@cache
def _narrow() -> ModuleType | None:
    try:
        from vllm_fl.cpu import narrow
    except Exception as error:  # no numba, one that does not fit numpy, or a torch without OpenMP
        info_once(f"small batches run slower without our numba kernel: {error}")
        return None
    return narrow


_LIBRARY = torch.library.Library("vllm_fl", "FRAGMENT")
_LIBRARY.define("cpu_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("cpu_linear", _linear, "CPU")
_LIBRARY.impl("cpu_linear", lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)), "Meta")
