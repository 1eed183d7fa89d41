"""What this machine has, found without importing vLLM or torch."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
from contextlib import suppress
from pathlib import Path


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def npu_nodes() -> list[str]:
    return sorted(glob.glob("/dev/davinci[0-9]*"))


def has_npu() -> bool:
    return bool(npu_nodes()) and package_folder("torch_npu") is not None


def cann_folder() -> Path | None:
    """Where CANN's ``set_env.sh`` says that the toolkit is."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and os.path.isdir(home) else None


def cann_version() -> str | None:
    folder = cann_folder()
    # The record lies in a folder that is named after the processor.
    for record in sorted(folder.glob("*-linux/ascend_*_install.info")) if folder else ():
        with suppress(OSError):
            if found := re.search(r"^version=(\S+)", record.read_text(errors="replace"), re.M):
                return found[1]
    return None


def has_nvidia_gpu() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg"))  # the second is WSL's


def vllm_has_kernels() -> bool:
    """False for a vLLM built with ``VLLM_TARGET_DEVICE=empty``."""
    folder = package_folder("vllm")
    return folder is not None and any(folder.glob("_C*.so"))
