"""Searches a package's text for the place that a missing name has moved to."""

from __future__ import annotations

import re
from collections import defaultdict

from patchkit._declare import Target
from patchkit._static.files.trees import Tree, module_name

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

    def candidates(self, symbol: Target) -> list[Target]:
        """The places that may hold the symbol now: those whose path is most like its old one."""
        if symbol.is_module:
            homes = [m for m in self._modules if m.rpartition(".")[2] == symbol.name]
        else:
            homes = self._homes.get(symbol.path[0], [])
        old = set(symbol.module.split("."))
        shared = {m: len(old.intersection(m.split("."))) for m in homes if m != symbol.module}
        most = max(shared.values(), default=0)
        return [Target(m, symbol.path, symbol.key) for m in sorted(shared) if shared[m] == most]
