"""``torch.npu``, with each function behind a new one.

torch.compile keeps its rules by object. It raises if one function has two names with different
rules, as ``torch.npu.synchronize`` would if it stood in for ``torch.cuda.synchronize``.
"""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch_npu


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    original = getattr(torch_npu.npu, name)
    if not inspect.isfunction(original):
        return original
    return wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
