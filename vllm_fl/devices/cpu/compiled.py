"""Loads the float32 kernels that numba compiles for the processor at hand."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from vllm_fl._log import info_once


@cache
def lack() -> str | None:
    """Why none of them can be built."""
    try:
        importlib.import_module(f"{__package__}.team")
    except Exception as error:  # no numba, one that does not fit numpy, or a torch without OpenMP
        info_once(f"the CPU runs slower without our numba kernels (the extra `cpu`): {error}")
        return f"needs numba: {error}"
    return None


@cache
def load(module: str, *shape: int) -> Any:
    """What the module's ``build`` gives for a shape, or ``None`` where it takes no such shape."""
    return None if lack() else importlib.import_module(f"{__package__}.{module}").build(*shape)
