"""Searches a package's text for the place that a missing name has moved to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from patchkit._declare import Target
from patchkit._static.trees import Tree, module_name

_DEFINITION = re.compile(rb"\n(?:(?:async def|def|class) (\w+)|(\w+) *(?::[^\n=]*)?=(?!=))")


class NameIndex:
    """The top-level names of every module in a package, found without parsing any."""

    def __init__(self, tree: Tree, package: str) -> None:
        self._modules: list[str] = []
        self._homes: dict[str, list[str]] = defaultdict(list)
        for path in tree.python_files(package):
            module = module_name(path)
            self._modules.append(module)
            for names in set(_DEFINITION.findall(b"\n" + (tree.read(path) or b""))):
                self._homes[b"".join(names).decode()].append(module)

    def candidates(self, symbol: Target) -> Iterator[Target]:
        """Places that may hold the symbol now, the closest to its old one first."""
        if symbol.is_module:
            homes = [m for m in self._modules if m.rpartition(".")[2] == symbol.name]
        else:
            homes = self._homes.get(symbol.path[0], [])
        old = set(symbol.module.split("."))
        others = sorted(set(homes) - {symbol.module})
        for module in sorted(others, key=lambda new: -len(old.intersection(new.split(".")))):
            yield Target(module, symbol.path, symbol.key)
