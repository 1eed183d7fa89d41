"""Packages other than the host, such as torch, as they are installed here."""

from __future__ import annotations

import sys
from functools import cache
from importlib import metadata
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.files.trees import ImportPath
from patchkit._static.sources import Say
from patchkit._static.symbols.facts import SourceFacts


class OtherPackage(NamedTuple):
    """A package's source, and what messages call it."""

    label: str
    facts: SourceFacts


class OtherPackages:
    """The installed packages other than the host, each opened on first use."""

    def __init__(self, say: Say) -> None:
        self._say, self._open = say, cache(self._package)

    def holding(self, symbol: Target) -> OtherPackage | None:
        return self._open(symbol.module.partition(".")[0])

    def _package(self, name: str) -> OtherPackage | None:
        tree = ImportPath(only=name)
        # The standard library is that of the Python which runs the host, and much of it is C.
        if name in sys.stdlib_module_names or not tree.holds(name):
            return None
        try:
            label = f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            label = name
        self._say(f"note: patches on {name} are judged against {label}, which is installed here")
        return OtherPackage(label, SourceFacts(tree))
