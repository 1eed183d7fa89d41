"""What the ``device.*`` patches put in place of ``torch.cuda``: the chosen device's own module.

Each function is wrapped in a new one. torch.compile keeps its rules by object, and raises if one
function has two names with different rules.
"""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

from vllm.platforms import current_platform


def synchronize(device: Any = None) -> None:
    """Wait for the device.

    A process that has not used it, such as the front end, leaves it alone.
    """
    module = current_platform.fl_device.module
    if getattr(module, "is_initialized", lambda: True)():
        module.synchronize(device)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    original = getattr(current_platform.fl_device.module, name)
    if not inspect.isfunction(original):
        return original
    return wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
