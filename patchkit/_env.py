"""The one parser of flags, lists and paths in the environment."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping

from patchkit._log import warn_once
from patchkit._suggest import nearest

ENVIRONMENT_VARIABLES = (
    "PATCHKIT_DISABLE",
    "PATCHKIT_ONLY",
    "PATCHKIT_FORCE",
    "PATCHKIT_ALLOW_DRIFT",
    "PATCHKIT_STRICT",
    "PATCHKIT_HOST_VERSION",
    "PATCHKIT_LOG_LEVEL",
    "PATCHKIT_LOG_FORMAT",
    "PATCHKIT_STATUS",
    "PATCHKIT_STATUS_DIR",
    "PATCHKIT_CACHE_DIR",
    "PATCHKIT_CONTROL_RUN",
)
"""Every variable that patchkit reads, for launchers that forward the environment by name."""

_ON = ("1", "true", "yes", "on", "y", "t", "enable", "enabled")
_OFF = ("0", "false", "no", "off", "n", "f", "disable", "disabled")

# White space and quotes, with the curly and the invisible ones that a pasted value brings along.
_PADDING = r"""\s'"`\u2018\u2019\u201c\u201d\u200b\ufeff"""
# A list in brackets, as JSON or YAML writes one. "[a-f]" alone is a glob, not a list.
_BRACKETED = re.compile(r"\[(?![\w!-]+\])([^\[\]]*)\]")


def _unpadded(text: str) -> str:
    return re.sub(rf"\A[{_PADDING}]+|[{_PADDING}]+\Z", "", text)


def env_text(name: str, environ: Mapping[str, str] = os.environ) -> str:
    """A variable's value without the padding around it, and with full-width forms made plain."""
    return _unpadded(unicodedata.normalize("NFKC", environ.get(name, "")))


def env_path(name: str) -> str:
    """A path, with the ``~`` and ``$HOME`` that only a shell would have expanded."""
    path = os.path.expanduser(os.path.expandvars(_unpadded(os.environ.get(name, ""))))
    if unknown := re.search(r"\A~[^/]*|\$\{?[A-Z_]\w*\}?", path):
        warn_once(f"{name} holds {unknown[0]}, which stands for nothing here; it is taken as spelt")
    return path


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
    return tuple(word for entry in env_entries(name, environ) for word in entry)


def env_entries(name: str, environ: Mapping[str, str] = os.environ) -> list[list[str]]:
    """The words of a list, grouped by the commas, semicolons and line ends between them."""
    text = env_text(name, environ).lower()
    if bracketed := _BRACKETED.fullmatch(text):
        text = bracketed[1]
    return [re.findall(f"[^{_PADDING}]+", entry) for entry in re.split(r"[,;\n\u3001]", text)]


def warn_of_misspelt_variables(environ: Mapping[str, str] = os.environ) -> None:
    """Warn of each ``PATCHKIT_*`` variable that is close to a known one."""
    known = {name.removeprefix("PATCHKIT_"): name for name in ENVIRONMENT_VARIABLES}
    for name in list(environ):
        is_stray = name.upper().startswith("PATCHKIT_") and name not in ENVIRONMENT_VARIABLES
        if is_stray and (meant := nearest(name.partition("_")[2], known)):
            warn_once(f"{name} has no effect (did you mean {known[meant]}?)")
