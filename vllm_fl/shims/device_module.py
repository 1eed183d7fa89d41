"""The chosen device's counterpart of ``torch.cuda``, with each function behind a new one.

torch.compile keeps its rules by object. It raises if one function has two names with different
rules, as a device's ``synchronize`` would if it stood in for ``torch.cuda.synchronize``.
"""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

from vllm.platforms import current_platform


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    original = getattr(current_platform.fl_device.module, name)
    if not inspect.isfunction(original):
        return original
    return wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
