"""Lookups of installed packages and entry points, without importing vLLM or torch."""

from __future__ import annotations

import importlib.util
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version


def package_folder(name: str) -> Path | None:
    """Return the folder of an installed package without importing it, or ``None``."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def installed_version(package: str) -> str | None:
    """Return a distribution's version, or ``None`` if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def parse_version(text: str | None) -> Version | None:
    """Return a ``Version``, or ``None`` for a missing or invalid one."""
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def entry_points(group: str) -> metadata.EntryPoints:
    """Return the installed entry points of a group."""
    return _all_entry_points().select(group=group)


@cache  # reading them visits every installed package
def _all_entry_points() -> metadata.EntryPoints | metadata.SelectableGroups:
    return metadata.entry_points()


def vllm_has_kernels() -> bool:
    """Whether vLLM has its compiled kernels. A ``VLLM_TARGET_DEVICE=empty`` build lacks them."""
    folder = package_folder("vllm")
    return folder is not None and any(folder.glob("_C*.so"))
