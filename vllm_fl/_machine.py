"""What this machine has, found without importing vLLM or torch."""

from __future__ import annotations

import glob
import importlib.util
from pathlib import Path


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def has_npu() -> bool:
    return bool(glob.glob("/dev/davinci[0-9]*")) and package_folder("torch_npu") is not None


def has_nvidia_gpu() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*"))


def vllm_has_kernels() -> bool:
    """False for a vLLM built with ``VLLM_TARGET_DEVICE=empty``."""
    folder = package_folder("vllm")
    return folder is not None and any(folder.glob("_C*.so"))
