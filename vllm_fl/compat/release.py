"""The vLLM releases that the plugin runs on. Importing this loads no vLLM."""

from __future__ import annotations

import os

from packaging.version import Version

from vllm_fl import _machine
from vllm_fl._errors import SetupError

OLDEST = (0, 13)
NEWEST = (0, 35)
SUPPORTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"


def require_supported(version: Version | None) -> None:
    if version is not None and version.release[:2] < OLDEST:
        raise SetupError(f"vllm-fl supports vLLM {SUPPORTED}, and this is vLLM {version}.")


def is_newer_than_known(version: Version | None) -> bool:
    return version is not None and version.release[:2] > NEWEST


def has_first_runner() -> bool:
    folder = _machine.package_folder("vllm")
    return folder is not None and (folder / "v1" / "worker" / "gpu_model_runner.py").exists()


def prefer_first_runner() -> None:
    """Where a release has both model runners, take the one that launches almost no Triton."""
    if has_first_runner():
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
