"""Source facts about what this interpreter could import, cheap enough to use at start-up."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from patchkit._declare import Target
from patchkit._static.files.storage import cache_folder, written_atomically
from patchkit._static.files.trees import ImportPath, Unreadable
from patchkit._static.parsing.excerpt import excerpt
from patchkit._static.parsing.fingerprint import is_recorded
from patchkit._static.parsing.syntax import decode

if TYPE_CHECKING:
    from patchkit._static.symbols.facts import SourceFacts


class InstalledSource:
    """The source of installed packages. It tries an excerpt before it parses a whole file."""

    def __init__(self) -> None:
        self._tree = ImportPath()

    def exists(self, symbol: Target) -> bool | None:
        with suppress(Unreadable):
            if symbol.is_module and self._tree.source_of(symbol.module):
                return True
            return True if self._excerpt(symbol) else self._full.exists(symbol)
        return None

    def is_recorded(self, symbol: Target, fingerprints: Collection[str]) -> bool | None:
        """Whether the symbol's body has one of the fingerprints; ``None`` if it cannot be read.

        Every process asks on every start, so a "yes" that one file settles is cached on disk.
        """
        with suppress(Unreadable):
            answer = self._answer(symbol, fingerprints)
            if os.path.exists(answer):
                return True
            if statement := self._excerpt(symbol):
                found = is_recorded([statement], fingerprints)
                if found:
                    with suppress(OSError), written_atomically(answer):
                        pass
                return found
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

    def _answer(self, symbol: Target, fingerprints: Collection[str]) -> Path:
        """The path of the empty file that caches a "yes" for this symbol, lock and source."""
        _, content = self._tree.source_of(symbol.module) or ("", b"")
        question = f"{symbol} {sorted(fingerprints)} ".encode() + content
        return cache_folder() / "reviewed" / hashlib.sha256(question).hexdigest()

    def _excerpt(self, symbol: Target) -> ast.stmt | None:
        if symbol.is_module or symbol.is_entry:
            return None
        source = self._tree.source_of(symbol.module)
        return excerpt(decode(source[1], source[0]), symbol.path) if source else None

    @cached_property
    def _full(self) -> SourceFacts:
        from patchkit._static.symbols.facts import SourceFacts

        return SourceFacts(self._tree)
