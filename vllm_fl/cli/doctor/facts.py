"""Collects the facts of an installation."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path
from typing import Any

from vllm_fl import _machine, _selection

_PACKAGES = ("vllm-fl", "vllm", "torch", "torch_npu", "triton", "flag_gems", "transformers")
# Named one by one, so that no key or token reaches a bug report.
_PREFIXES = ("VLLM_FL_", "PATCHKIT_")
_VARIABLES = (
    "VLLM_PLUGINS",
    "VLLM_VERSION",
    "VLLM_TARGET_DEVICE",
    "USE_FLAGGEMS",
    "ASCEND_HOME_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "SOC_VERSION",
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
)
_PATIENCE = 300


@dataclass
class Facts:
    versions: dict[str, str | None]
    variables: dict[str, str]
    other_platform_plugins: list[str]
    patches: list[dict[str, Any]]
    reason: str
    """Why we drive vLLM, or do not."""

    refused: bool
    # The rest is the probe's, for as far as it got.
    stage: str | None = "start Python"
    """What the probe was doing when it failed; ``None`` if it finished."""

    error: str = ""
    npus: int | None = None
    soc: str | None = None
    atb_missing: bool = False
    platform: str | None = None
    device: str | None = None
    operators: dict[str, str] = field(default_factory=dict)


def collect() -> Facts:
    forecast = _selection.current()
    plugins = entry_points(group="vllm.platform_plugins")
    known: dict[str, Any] = dict(
        versions={
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
            "CANN": _machine.cann_version(),
        },
        variables={
            name: value
            for name, value in sorted(os.environ.items())
            if name in _VARIABLES or name.startswith(_PREFIXES)
        },
        other_platform_plugins=sorted({p.name for p in plugins if p.module != "vllm_fl"}),
        patches=_patches(),
        reason=forecast.reason,
        refused=forecast.refused,
    )
    return Facts(**known | _probe())


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    # Elsewhere than in the working folder, whose files `-m` would let shadow the packages.
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
        )


def _patches() -> list[dict[str, Any]]:
    listed = _python("patchkit", "list", "--json")
    rows: list[dict[str, Any]] = [] if listed.returncode else json.loads(listed.stdout)["patches"]
    return [{key: row[key] for key in ("id", "status", "reason")} for row in rows]


def _probe() -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("r") as file:
        found: dict[str, Any] = {}
        try:
            process = _python(f"{__package__}.probe", file.name)
            if process.returncode:
                last_words = " ".join(process.stderr.strip().splitlines()[-3:])[-600:]
                found["error"] = f"the process ended with status {process.returncode}: {last_words}"
        except subprocess.TimeoutExpired:
            found["error"] = f"no answer in {_PATIENCE} s"
        for line in Path(file.name).read_text().splitlines():
            found |= json.loads(line)
        return found
