"""The one parser of flags and lists in the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from patchkit._log import warn_once

ENVIRONMENT_VARIABLES = (
    "PATCHKIT_DISABLE",
    "PATCHKIT_ONLY",
    "PATCHKIT_FORCE",
    "PATCHKIT_STRICT",
    "PATCHKIT_HOST_VERSION",
    "PATCHKIT_LOG_LEVEL",
    "PATCHKIT_LOG_FORMAT",
    "PATCHKIT_STATUS",
    "PATCHKIT_STATUS_DIR",
    "PATCHKIT_CACHE_DIR",
)
"""Every variable that patchkit reads, for launchers that forward the environment by name."""

_ON = ("1", "true", "yes", "on", "y", "t")
_OFF = ("0", "false", "no", "off", "n", "f")


def env_text(name: str, environ: Mapping[str, str] = os.environ) -> str:
    """A variable's value without the white space and stray quotes around it."""
    return environ.get(name, "").strip(" \t\r\n'\"")


def env_flag(name: str, default: bool = False, environ: Mapping[str, str] = os.environ) -> bool:
    """Read a yes-or-no variable. Unset, empty or nonsense (which warns) gives the default."""
    text = env_text(name, environ).lower()
    if text in _ON or text in _OFF:
        return text in _ON
    if text:
        warn_once(
            f"{name}={environ[name]!r} is neither on (1, true, yes, on) nor off "
            f"(0, false, no, off); it stays {'on' if default else 'off'}",
        )
    return default


def env_list(name: str, environ: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Read a list, in lower case: commas, semicolons, white space and quotes all separate."""
    return tuple(re.findall(r"""[^\s,;'"]+""", environ.get(name, "").lower()))
