"""What a guard is told, and what it may answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from patchkit._errors import DeclarationError


@dataclass(frozen=True)
class Skip:
    """A guard's "no", with the reason to report."""

    reason: str

    def __post_init__(self) -> None:
        if not (isinstance(self.reason, str) and self.reason.strip()):
            raise DeclarationError(f"Skip: reason must be a non-empty string, not {self.reason!r}")

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Context:
    """The argument of a guard."""

    host: str
    """The name of the host distribution."""

    version: Version | None
    """The host's release number, or ``None`` where it is unknown."""

    facts: Mapping[str, Any]
    """The keyword arguments given to ``Engine.apply``."""


Guard = Callable[[Context], bool | Skip]
