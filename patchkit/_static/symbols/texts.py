"""Searches a package's text for a word, and for the place that a missing name has moved to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import groupby

from patchkit._declare import Target
from patchkit._static.files.trees import Tree, module_name

_DEFINITION = re.compile(rb"\n(?:(?:async def|def|class) (\w+)|(\w+) *(?::[^\n=]*)?=(?!=))")


_MOST_NAMESAKES = 12
"""The most modules that may define a moved name. Beyond that it is common, like ``logger``."""


class TextIndex:
    """The text of a whole package, to be searched without parsing any of it."""

    def __init__(self, tree: Tree, package: str) -> None:
        self._files = {path: tree.read(path) or b"" for path in tree.python_files(package)}
        self._modules = list(map(module_name, self._files))
        self._found: dict[str, list[tuple[str, str]]] = {}
        self._text = cache(lambda path: self._files[path].decode(errors="replace"))

    def texts_with(self, word: str) -> list[tuple[str, str]]:
        """The path and the text of each file that holds it."""
        if word not in self._found:
            wanted = word.encode()
            self._found[word] = [
                (path, self._text(path))
                for path, content in self._files.items()
                if wanted in content
            ]
        return self._found[word]

    def texts(self) -> Iterator[tuple[str, str]]:
        """The path and the text of every file."""
        return ((path, content.decode(errors="replace")) for path, content in self._files.items())

    def defines(self, name: str) -> bool:
        """Whether the package has a class, a function or a method of this name."""
        return name in self._homes or bool(self.texts_with(f"def {name}("))

    @cached_property
    def _homes(self) -> dict[str, list[str]]:
        homes = defaultdict(list)
        for module, content in zip(self._modules, self._files.values(), strict=True):
            for names in set(_DEFINITION.findall(b"\n" + content)):
                homes[b"".join(names).decode()].append(module)
        return homes

    def candidates(self, symbol: Target, is_excluded: Callable[[Target], bool]) -> list[Target]:
        """The places that may hold the symbol now: those whose path is most like its old one."""
        if symbol.is_module:
            homes = [m for m in self._modules if m.rpartition(".")[2] == symbol.name]
        else:
            homes = self._homes.get(symbol.path[0], [])
        old = set(symbol.module.split("."))
        ranked = sorted(
            (-len(old.intersection(m.split("."))), m) for m in homes if m != symbol.module
        )
        for _, group in groupby(
            ranked if len(ranked) <= _MOST_NAMESAKES else (), lambda pair: pair[0]
        ):
            places = (Target(module, symbol.path, symbol.key) for _, module in group)
            if found := [place for place in places if not is_excluded(place)]:
                return found
        return []
