"""Guards for patch declarations. They import neither vLLM nor torch, and need no facts.

A shared patch asks for a capability, so that a new device gets it too. Only a device's own patches
use ``on_device``.
"""

from __future__ import annotations

from collections.abc import Callable

from patchkit import Context, Skip
from vllm_fl import _machine, _selection, settings
from vllm_fl.device import Vendor

OWN_VARIABLES = tuple(name for name in settings.READ if name.startswith("VLLM_"))
"""Ours among the ``VLLM_*`` variables, which vLLM must be told about."""


def active(context: Context) -> bool | Skip:
    """Guard: our platform drives vLLM."""
    return _unless(lambda vendor: None)


def off_cuda(context: Context) -> bool | Skip:
    """Guard: the device has neither ``torch.cuda`` nor the Triton that vLLM's runner launches."""
    return _unless(lambda v: v.cuda_compatible and f"the device {v.name} has CUDA and Triton")


def off_cuda_with_triton(context: Context) -> bool | Skip:
    """Guard: Triton is installed, though vLLM's runner cannot launch kernels on the device."""
    has_triton = _machine.package_folder("triton") is not None
    return off_cuda(context) and (has_triton or Skip("Triton is not installed"))


def without_vllm_kernels(context: Context) -> bool | Skip:
    """Guard: vLLM's compiled kernels do not run on the device."""
    return _unless(lambda v: v.has_vllm_kernels() and "vLLM's own CUDA kernels are in use")


def on_cuda_without_kernels(context: Context) -> bool | Skip:
    """Guard: the device is compatible with CUDA, but vLLM's compiled kernels do not run on it."""
    wanted = _unless(lambda v: not v.cuda_compatible and f"the device {v.name} has no CUDA")
    return wanted and without_vllm_kernels(context)


def without_own_stand_ins(context: Context) -> bool | Skip:
    """Guard: the device lacks ``torch.cuda``, and its package does not redirect that itself."""
    wanted = _unless(lambda v: v.own_stand_ins and f"the device {v.name} has patches of its own")
    return wanted and off_cuda(context)


def on_device(name: str) -> Callable[[Context], bool | Skip]:
    """Return a guard for the device whose entry point in ``vllm_fl.devices`` has this name."""

    def guard(context: Context) -> bool | Skip:
        return _unless(lambda v: v.name != name and f"it is for {name}, and the device is {v.name}")

    guard.__name__ = guard.__qualname__ = f"on_{name}"
    return guard


def _unless(objection: Callable[[Vendor], str | bool | None]) -> bool | Skip:
    selection = _selection.current()
    if selection.vendor is None:
        return Skip(f"vllm-fl is not the active platform: {selection.reason}")
    reason = objection(selection.vendor)
    return Skip(str(reason)) if reason else True


on_ascend, on_cpu = on_device("ascend"), on_device("cpu")
