"""NVIDIA GPUs, with vLLM's full wheel or with one that was built without its kernels."""

from __future__ import annotations

import glob
import os

from vllm_fl import _machine, settings
from vllm_fl.device import Vendor

VISIBLE = "CUDA_VISIBLE_DEVICES"


def has_gpu() -> bool:
    """Whether this machine has an NVIDIA GPU, going by its device files."""
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg"))  # the second is WSL's


class CUDAVendor(Vendor):
    """Detects NVIDIA GPUs, and whether vLLM has its own kernels for them."""

    priority = 1
    cuda_compatible = True
    stock_platform = "cuda"
    variables = (VISIBLE,)

    def platform(self) -> str:
        if self.has_vllm_kernels():
            return f"{__name__}.native_platform.NativeCUDAPlatform"
        return f"{__name__}.platform.CUDAPlatform"

    def present(self) -> str | None:
        return "an NVIDIA GPU is present" if has_gpu() else None

    def lack(self) -> str | None:
        return None if has_gpu() else "this machine has no NVIDIA GPU"

    def hidden(self) -> str | None:
        visible = os.environ.get(VISIBLE, "0").strip()
        if (not visible or visible.startswith("-")) and has_gpu():
            return (
                f"{VISIBLE} hides this machine's GPUs; "
                f"for a Ray driver whose workers have them, set {settings.PLATFORM}={self.name}"
            )
        return None

    def has_vllm_kernels(self) -> bool:
        return _machine.vllm_has_kernels()
