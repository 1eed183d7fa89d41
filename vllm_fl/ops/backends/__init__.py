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
    if backend == "reference" and device.reference_kernels:
        return device.reference_kernels
    if backend != "vendor":
        return f"{__name__}.{backend}"
    if device.vendor_kernels is None:
        raise UnavailableError(f"{device.type} has no vendor kernels")
    return device.vendor_kernels


def is_reference(module: str) -> bool:
    return module.endswith(".reference")


@cache
def kernels(module: str) -> dict[str, Kernel]:
    return {kernel.op: kernel for kernel in importlib.import_module(module).load()}
