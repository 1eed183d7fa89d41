"""Collects the facts of an installation."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_fl import _machine, _selection, _vendors, settings
from vllm_fl.device import Facts

_PACKAGES = ("vllm-fl", "vllm", "torch", "triton", "flag_gems", "transformers")
# Named one by one, so that no key or token reaches a bug report.
_PREFIXES = ("VLLM_FL_", "PATCHKIT_")
_OTHERS = ("VLLM_PLUGINS", "VLLM_TARGET_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD")
_VARIABLES = (*settings.READ, *settings.UNREAD, *_OTHERS)
_PATIENCE = 300


def collect() -> Facts:
    forecast = _selection.current()
    plugins = _machine.entry_points("vllm.platform_plugins")
    versions = {name: _machine.installed_version(name) for name in _PACKAGES}
    shown, devices = set(_VARIABLES), {}
    hardware: dict[str, Any] = {}
    for name, vendor in _vendors.working().items():
        versions |= _vendors.ask(vendor, lambda v: dict(v.versions())) or {}
        shown |= _vendors.ask(vendor, lambda v: set(v.variables)) or set()
        hardware |= _vendors.ask(vendor, lambda v: dict(v.facts)) or {}
        devices[name] = "present" if _vendors.ask(vendor, lambda v: v.present()) else "absent"
    known: dict[str, Any] = dict(
        versions={
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            **versions,
        },
        variables={
            name: value
            for name, value in sorted(os.environ.items())
            if name in shown or name.startswith(_PREFIXES)
        },
        defaults=[
            {**default._asdict(), "yours": os.environ.get(default.name)}
            for default in settings.DEFAULTS
        ],
        devices=devices | _vendors.broken(),
        other_platform_plugins=sorted({p.name for p in plugins if p.module != "vllm_fl"}),
        patches=_patches(),
        reason=forecast.reason,
        refused=forecast.refused,
    )
    found = _probe()
    faults = found.pop("faults", {})
    known["devices"] |= faults
    for name in set(found) - set(Facts.__dataclass_fields__):
        hardware[name] = found.pop(name)
    return Facts(**known | found, hardware=hardware)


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
