"""Detects a ``patchkit`` that vllm-patchkit has overwritten or removed. Both own its files.

This imports no patchkit, so that it still works when nothing else starts.
"""

from __future__ import annotations

import base64
import csv
import hashlib
from importlib import metadata
from pathlib import Path

from vllm_fl import _machine

REMEDY = (
    "pip uninstall vllm-patchkit, then install vllm-fl again with --force-reinstall --no-deps; "
    "it includes patchkit"
)


def mismatch() -> str | None:
    """Return what is wrong with the installed ``patchkit``, or ``None`` if it is vllm-fl's own."""
    ours, other = map(_machine.installed_version, ("vllm-fl", "vllm-patchkit"))
    if ours is None:
        return None
    if other is not None and other != ours:
        return f"vllm-fl {ours} and vllm-patchkit {other} are both installed, and both own patchkit"
    files = _recorded_files()
    if not all(path.is_file() for path in files):
        return (
            f"files of vllm-fl {ours}'s patchkit are missing, "
            "as happens when vllm-patchkit is uninstalled beside it"
        )
    if other is not None and not all(_matches(path, digest) for path, digest in files.items()):
        return f"vllm-patchkit {other}, of another commit, has overwritten vllm-fl's patchkit"
    return None


def _recorded_files() -> dict[Path, str]:
    """Return patchkit's files and hashes from RECORD.

    ``Distribution.files`` omits missing files.
    """
    ours = metadata.distribution("vllm-fl")
    return {
        Path(str(ours.locate_file(name))): digest
        for name, digest, _ in csv.reader((ours.read_text("RECORD") or "").splitlines())
        if name.startswith("patchkit/") and digest
    }


def _matches(path: Path, digest: str) -> bool:
    algorithm, _, expected = digest.partition("=")
    found = hashlib.new(algorithm, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(found).decode().rstrip("=") == expected
