"""Keeps verdicts between starts. It is only a cache: what cannot be read is measured again."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vllm_fl.ops.trial import Trial, Verdict

_PACKAGES = ("vllm", "torch", "triton", "flag_gems", "torch_npu")
LAST_ENGINE = "last-engine.json"


def folder() -> Path:
    """Beside vLLM's own caches."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("VLLM_CACHE_ROOT") or os.path.join(cache_home, "vllm")
    return Path(root).expanduser() / "fl_ops"


def read(name: str) -> Any:
    try:
        return json.loads((folder() / name).read_text())
    except (OSError, ValueError):
        return None


def write(name: str, content: object) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder(), delete=False) as file:
            json.dump(content, file, indent=1)
        os.replace(file.name, folder() / name)


class VerdictStore:
    """One small file per trial, so that ranks and engines never overwrite each other's."""

    def __init__(self, setting: str, refresh: bool = False) -> None:
        self._setting = setting
        self._refresh = refresh

    def get(self, trial: Trial) -> Verdict | None:
        match None if self._refresh else read(self._name(trial)):
            case {"problem": str() | None as problem, "microseconds": float() | None as time}:
                return Verdict(problem, time)
        return None

    def put(self, trial: Trial, verdict: Verdict) -> None:
        if verdict.lasting:
            write(self._name(trial), asdict(verdict))

    def _name(self, trial: Trial) -> str:
        key = f"{self._setting} {self._software} {trial.spec} {trial.module} {trial.mode}"
        return f"{trial.spec.op}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"

    @cached_property
    def _software(self) -> str:
        ours = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
        return " ".join([*map(_version, _PACKAGES), hashlib.sha256(ours).hexdigest()])


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"
