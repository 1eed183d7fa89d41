"""Searches a package's text for a word, and for the place that a missing name has moved to."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property

from patchkit._declare import Target
from patchkit._static.files.trees import Tree, module_name

_DEFINITION = re.compile(rb"\n(?:(?:async def|def|class) (\w+)|(\w+) *(?::[^\n=]*)?=(?!=))")


class TextIndex:
    """Answers for a whole package, without parsing any of it."""

    def __init__(self, tree: Tree, package: str) -> None:
        self._files = {path: tree.read(path) or b"" for path in tree.python_files(package)}
        self._modules = list(map(module_name, self._files))
        self._found: dict[str, list[tuple[str, str]]] = {}

    def texts_with(self, word: str) -> list[tuple[str, str]]:
        """The path and the text of each file that holds it."""
        if word not in self._found:
            wanted = word.encode()
            self._found[word] = [
                (path, content.decode(errors="replace"))
                for path, content in self._files.items()
                if wanted in content
            ]
        return self._found[word]

    @cached_property
    def _homes(self) -> dict[str, list[str]]:
        homes = defaultdict(list)
        for module, content in zip(self._modules, self._files.values(), strict=True):
            for names in set(_DEFINITION.findall(b"\n" + content)):
                homes[b"".join(names).decode()].append(module)
        return homes

    def candidates(self, symbol: Target, before: Tree | None) -> list[Target]:
        """The places that may hold the symbol now: those whose path is most like its old one.

        ``before`` is a release that had the symbol. A module that it had too is no new home.
        """
        if symbol.is_module:
            homes = [m for m in self._modules if m.rpartition(".")[2] == symbol.name]
            homes = [m for m in homes if not (before and before.source_of(m))]
        else:
            homes = self._homes.get(symbol.path[0], [])
        old = set(symbol.module.split("."))
        shared = {m: len(old.intersection(m.split("."))) for m in homes if m != symbol.module}
        most = max(shared.values(), default=0)
        return [Target(m, symbol.path, symbol.key) for m in sorted(shared) if shared[m] == most]
