"""One version of the host, and the way to its source."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from packaging.version import Version

from patchkit._declare import release_of
from patchkit._static.files.trees import Tree

Say = Callable[[str], None]
"""Takes a line of progress, or a warning."""


@dataclass(frozen=True, eq=False)
class Release:
    """One version of the host, and the way to open its source."""

    host: str
    version: str | None
    origin: str
    """The path or the pinned requirement that it came from."""

    open: Callable[[], AbstractContextManager[Tree]]
    from_index: bool = False

    @property
    def number(self) -> Version | None:
        return release_of(self.version)

    @property
    def label(self) -> str:
        return self.version or "unknown"

    def __str__(self) -> str:
        return f"{self.host} {self.version or 'of unknown version'}"
