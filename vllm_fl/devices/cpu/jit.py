"""Lazy loading of the numba kernels, which are optional and compile on first use."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from vllm_fl._log import info_once


@cache
def lack() -> str | None:
    """Return why the numba kernels cannot be built here, or ``None``."""
    try:
        importlib.import_module(f"{__package__}.openmp")
    except Exception as error:  # no numba, one that does not fit numpy, or a torch without OpenMP
        info_once(f"the CPU runs slower without our numba kernels (the extra `cpu`): {error}")
        return f"needs numba: {error}"
    return None


@cache
def load(module: str, *variant: object) -> Any:
    """Return a module's ``build(*variant)``, or ``None`` without numba."""
    return None if lack() else importlib.import_module(f"{__package__}.{module}").build(*variant)
