"""Everything that the checks ask of one source tree."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from patchkit._checks.hints import nearest
from patchkit._declare import Target
from patchkit._static.files.trees import Tree
from patchkit._static.parsing.fingerprint import fingerprint
from patchkit._static.symbols.classes import SourceClass
from patchkit._static.symbols.lookups import Defined, Lookup, Package, either
from patchkit._static.symbols.mappings import find_entry, known_entries
from patchkit._static.symbols.moves import NameIndex
from patchkit._static.symbols.resolver import Resolver

# A name that is defined in more places than this, such as "logger", has not moved to any of them.
_MOST_HOMES = 3


class Body(NamedTuple):
    fingerprint: str
    text: str
    nodes: list[ast.AST]


class SourceFacts:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.resolver = Resolver(tree)
        self._indexes: dict[str, NameIndex] = {}

    def covers(self, symbol: Target) -> bool:
        return self.tree.holds(symbol.module.partition(".")[0])

    def find(self, symbol: Target) -> Lookup:
        """Look for the slot that a patch would change."""
        found = self.resolver.lookup(symbol.module, symbol.path)
        if symbol.key is None or not found.things:
            return found
        return either(find_entry(mapping, symbol.key) for mapping in found.things)

    def exists(self, symbol: Target) -> bool | None:
        found = self.find(symbol).exists
        owner = None if found else self.owner(symbol)
        return owner.provides(symbol.name) if owner else found

    def owner(self, symbol: Target) -> SourceClass | None:
        """The class that the symbol is an attribute of, if any."""
        if symbol.is_entry or len(symbol.path) < 2:
            return None
        cls = self.resolver.lookup(symbol.module, symbol.owner_path).only_class()
        return SourceClass(self.resolver, cls) if cls else None

    def is_module(self, symbol: Target, name: str) -> bool:
        return self.find(symbol).things == (Package(name),)

    def imported_part(self, symbol: Target) -> Target | None:
        """Of ``module.name.more``, the module and the name; ``None`` if it starts at no module."""
        found, module = self.resolver.lookup(symbol.module), symbol.module
        for name in symbol.path:
            if not found.things:
                return None
            found = self.resolver.descend(found, [name])
            if not (len(found.things) == 1 and isinstance(found.things[0], Package)):
                return Target(module, (name,))
            module = found.things[0].name
        return None

    def body(self, symbol: Target) -> Body | None:
        """The symbol's definition, where it is in the tree. A whole module has none."""
        parts = [thing for thing in self.find(symbol).things if isinstance(thing, Defined)]
        if not parts:
            return None
        nodes = [part.node for part in parts]
        return Body(fingerprint(nodes), "\n".join(map(_text, parts)), nodes)

    def hint(self, symbol: Target) -> str:
        return self.moved(symbol, symbol.module.partition(".")[0]) or self.nearest(symbol)

    def moved(self, symbol: Target, package: str) -> str:
        """A clause that says where in the package the symbol is now, or nothing."""
        if symbol.module.partition(".")[0] != package:
            return ""
        if symbol.path and self.resolver.lookup(symbol.module, symbol.path[:1]).exists:
            # The class or mapping is still here; a method may have become a function.
            function = Target(symbol.module, symbol.path[-1:])
            is_member = len(symbol.path) > 1 and not symbol.is_entry
            return f"there is a {function} now" if is_member and self.find(function).exists else ""
        if package not in self._indexes:
            self._indexes[package] = NameIndex(self.tree, package)
        candidates = self._indexes[package].candidates(symbol)
        if len(candidates) > _MOST_HOMES:
            return ""
        homes = [str(place) for place in candidates if self.find(place).exists]
        if homes:
            return f"it now lives at {' or '.join(homes)}"
        outer = Target(symbol.module, symbol.path[:1])
        moved = self.moved(outer, package) if symbol != outer else ""
        return moved.replace("it", outer.name, 1)

    def nearest(self, symbol: Target) -> str:
        """A clause that names the closest name to the symbol's first missing part, or nothing."""
        found = self.resolver.lookup(symbol.module)
        if not found.things:
            folder, _, leaf = symbol.module.replace(".", "/").rpartition("/")
            beside = self.tree.entries(folder) if folder else []
            return nearest(leaf, (name.removesuffix(".py") for name in beside))
        for name in symbol.path:
            inner = self.resolver.descend(found, [name])
            if not inner.things:
                return nearest(name, self._members(found))
            found = inner
        mappings = (thing for thing in found.things if isinstance(thing, Defined))
        return nearest(symbol.name, (str(key) for m in mappings for key in known_entries(m)))

    def _members(self, found: Lookup) -> Iterable[str]:
        if cls := found.only_class():
            return SourceClass(self.resolver, cls).attributes()
        first = found.things[0]
        module = self.resolver.module(first.name) if isinstance(first, Package) else None
        return [*module.scope.names, *module.scope.annotated] if module else ()


def _text(part: Defined) -> str:
    node = part.node
    assert isinstance(node, ast.stmt | ast.expr)
    first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
    return textwrap.dedent("\n".join(part.module.text.split("\n")[first - 1 : node.end_lineno]))
