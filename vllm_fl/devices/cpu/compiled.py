"""Float32 kernels for the CPU, which numba compiles for the processor at hand."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_fl._log import info_once


@cache
def load(module: str, *shape: int) -> Callable[..., Any] | None:
    """What the module's ``build`` gives for a shape, or ``None`` where that cannot run."""
    try:
        build = importlib.import_module(f"{__package__}.{module}").build
        kernel: Callable[..., Any] | None = build(*shape)
    except Exception as error:  # no numba, one that does not fit numpy, or a torch without OpenMP
        info_once(f"the CPU runs slower without our numba kernels: {error}")
        return None
    return kernel
