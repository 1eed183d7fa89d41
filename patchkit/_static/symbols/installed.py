"""Source facts about what this interpreter could import, at a price that start-up can bear."""

from __future__ import annotations

import ast
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from patchkit._declare import Target
from patchkit._static.files.trees import ImportPath, Unreadable
from patchkit._static.parsing.excerpt import excerpt
from patchkit._static.parsing.fingerprint import is_recorded
from patchkit._static.parsing.syntax import decode

if TYPE_CHECKING:
    from patchkit._static.symbols.facts import SourceFacts


class InstalledSource:
    """Tries an excerpt first, and loads the full resolver only where that does not answer."""

    def __init__(self) -> None:
        self._tree = ImportPath()

    def exists(self, symbol: Target) -> bool | None:
        with suppress(Unreadable):
            if symbol.is_module and self._tree.source_of(symbol.module):
                return True
            return True if self._excerpt(symbol) else self._full.exists(symbol)
        return None

    def is_recorded(self, symbol: Target, fingerprints: Collection[str]) -> bool | None:
        with suppress(Unreadable):
            if statement := self._excerpt(symbol):
                return is_recorded([statement], fingerprints)
            if body := self._full.body(symbol):
                return is_recorded(body.nodes, fingerprints)
        return None

    def moved(self, symbol: Target, package: str) -> str:
        with suppress(Unreadable):
            return self._full.moved(symbol, package)
        return ""

    def nearest(self, symbol: Target) -> str:
        with suppress(Unreadable):
            return self._full.nearest(symbol)
        return ""

    def _excerpt(self, symbol: Target) -> ast.stmt | None:
        if symbol.is_module or symbol.is_entry:
            return None
        source = self._tree.source_of(symbol.module)
        return excerpt(decode(source[1], source[0]), symbol.path) if source else None

    @cached_property
    def _full(self) -> SourceFacts:
        from patchkit._static.symbols.facts import SourceFacts

        return SourceFacts(self._tree)
