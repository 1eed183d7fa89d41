"""The on-disk cache of trial results. What cannot be read is measured again."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from vllm_fl import _machine, _selection
from vllm_fl.ops import backends
from vllm_fl.ops.kernel import UnavailableError
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.ops.trial import Trial, TrialResult

_PACKAGES = ("vllm", "torch", "triton", "flag_gems")
LAST_ENGINE = "last-engine.json"
_DAY = 24 * 3600
_RETRY_AFTER = (0, _DAY, 7 * _DAY, 90 * _DAY)
"""Seconds until a failed kernel is tried again, by how often it has failed."""


def folder() -> Path:
    """Return the cache's folder, which is beside vLLM's own caches."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("VLLM_CACHE_ROOT") or os.path.join(cache_home, "vllm")
    return Path(root).expanduser() / "fl_ops"


def read(name: str) -> Any:
    """Return a cached JSON file's content, or ``None``."""
    try:
        return json.loads((folder() / name).read_text())
    except (OSError, ValueError):
        return None


def write(name: str, content: object) -> None:
    """Write a JSON file to the cache atomically. A read-only cache is ignored."""
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder(), delete=False) as file:
            json.dump(content, file, indent=1)
        os.replace(file.name, folder() / name)


class TrialCache:
    """The cached trial results, in a file each, so that ranks never overwrite each other's."""

    def __init__(self, setting: str, refresh: bool = False) -> None:
        self._setting = setting
        self._refresh = refresh
        self._made = time.time()

    def get(self, trial: Trial) -> TrialResult | None:
        """Return a trial's cached result, or ``None`` if it has to run."""
        result, written = self._read(trial)
        if self._refresh or result is None:
            return None
        is_recent = 0 <= time.time() - written < _RETRY_AFTER[result.strikes]
        this_start = self._made <= written <= time.time()
        return result if is_recent or this_start or not result.problem else None

    def put(self, trial: Trial, result: TrialResult) -> None:
        """Cache a result. A failure that recurs on a later start is kept for longer."""
        if not result.lasting:
            return
        earlier, written = self._read(trial)
        if result.problem and earlier and earlier.problem:
            # A failure written during this start is another rank's, and so is no new strike.
            strikes = min(earlier.strikes + (written < self._made), len(_RETRY_AFTER) - 1)
            result = replace(result, strikes=max(strikes, result.strikes))
        write(self._name(trial), asdict(result) | {"time": time.time()})

    def _read(self, trial: Trial) -> tuple[TrialResult | None, float]:
        match read(self._name(trial)):
            case {
                "problem": str() | None as problem,
                "microseconds": float() | None as microseconds,
                "stall": float() | None as stall,
                "strikes": int(strikes),
                "time": float(written),
            } if 0 <= strikes < len(_RETRY_AFTER):
                return TrialResult(problem, microseconds, strikes=strikes, stall=stall), written
        return None, 0.0

    def _name(self, trial: Trial) -> str:
        code = f"{_beside(trial.module)} {_offered(trial)}"
        key = f"{self._setting} {self._software} {code} {trial.spec} {trial.module} {trial.mode}"
        return f"{trial.spec.op}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"

    @cached_property
    def _software(self) -> str:
        vendor = _selection.current().vendor
        versions = [*map(_machine.installed_version, _PACKAGES), vendor and vendor.versions()]
        return f"{versions} {_digest(Path(__file__).parent.rglob('*.py'))}"


@cache
def _beside(module: str) -> str:
    """Return a hash of a back end's source, and of the other modules of its package."""
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return ""
    path = Path(spec.origin)
    return _digest(path.parent.glob("*.py") if spec.parent else [path])


def _offered(trial: Trial) -> list[str]:
    """Return the operators that a back end has now.

    A library that no longer imports removes some.
    """
    with suppress(UnavailableError):
        return sorted(backends.kernels(trial.module)) if trial.spec.op in OPERATORS else []
    return []


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
