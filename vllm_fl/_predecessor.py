"""Warnings for users who switch from vllm-plugin-FL. Imports neither vLLM nor torch."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from patchkit import env_flag, env_list
from vllm_fl import _machine, settings
from vllm_fl.device import Finding

_DISTRIBUTION = "vllm-plugin-fl"
_OUR_PREFIX = "VLLM_FL_"


def unread_variables() -> Iterator[str]:
    """Yield a warning for each variable of vllm-plugin-FL's, or misspelt one, that we ignore."""
    for name in sorted(filter(env_list, os.environ)):
        if remedy := settings.UNREAD.get(name):
            yield f"vllm-fl does not read {name}: {remedy}"
        elif name.startswith(_OUR_PREFIX) and name not in settings.READ:
            nearest = difflib.get_close_matches(name, settings.READ, n=1, cutoff=0.85)
            remedy = f"did you mean {nearest[0]}?" if nearest else "docs/environment.md lists ours"
            yield f"vllm-fl does not read {name}: {remedy}"


def kernel_requests() -> list[str]:
    """Return the set variables that choose kernels, and so have no effect without our platform."""
    names = (settings.PREFER, settings.PER_OP, settings.CONFIG, settings.OP_CONFIG)
    lists = (settings.ALLOW, settings.DENY, settings.DENY_MORE)
    switch = [settings.USE_FLAGGEMS] if env_flag(settings.USE_FLAGGEMS) else []
    return [*switch, *filter(env_list, (*names, *lists))]


def collision() -> Finding | None:
    """Detect an installed vllm-plugin-FL, which owns the same package name, ``vllm_fl``."""
    plugins = _machine.entry_points("vllm.platform_plugins")
    owners = [entry.dist.name for entry in plugins if entry.module == __package__ and entry.dist]
    shadow = Path(__file__).with_name("worker")
    if any(canonicalize_name(owner) == _DISTRIBUTION for owner in owners):
        return Finding(
            "both-installed",
            "vllm-plugin-FL is installed too, and it owns the same package vllm_fl",
            f"pip uninstall {_DISTRIBUTION} vllm-fl, then install vllm-fl again",
        )
    if (shadow / "__init__.py").exists():
        return Finding(
            "both-installed",
            f"{shadow} is left from vllm-plugin-FL, and hides our worker.py",
            f"pip uninstall vllm-fl, delete {shadow.parent}, then install vllm-fl again",
        )
    return None
