"""The back ends. Each module's ``load()`` lists its kernels or raises ``UnavailableError``."""

from __future__ import annotations

import importlib
from functools import cache
from typing import TYPE_CHECKING

from vllm_fl.ops.kernel import Kernel, UnavailableError

if TYPE_CHECKING:
    from vllm_fl.device import Device

NAMES = ("vendor", "flagos", "reference")


def module_of(backend: str, device: Device) -> str:
    """Return the name of the module that holds a back end's kernels for a device."""
    if backend == "reference" and device.reference_kernels:
        return device.reference_kernels
    if backend != "vendor":
        return f"{__name__}.{backend}"
    if device.vendor_kernels is None:
        raise UnavailableError(f"{device.type} has no vendor kernels")
    return device.vendor_kernels


def is_reference(module: str) -> bool:
    """Whether a module holds reference kernels, the general ones or a device's."""
    return module.endswith(".reference")


@cache
def kernels(module: str) -> dict[str, Kernel]:
    """Load a back end's module, and return its kernels by operator."""
    return {kernel.op: kernel for kernel in importlib.import_module(module).load()}
