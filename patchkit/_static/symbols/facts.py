"""Everything that the checks ask of one source tree."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

from patchkit._checks.findings import nearest, successor
from patchkit._declare import Target
from patchkit._static.files.trees import Tree
from patchkit._static.parsing.fingerprint import fingerprint
from patchkit._static.symbols.classes import SourceClass
from patchkit._static.symbols.lookups import Defined, Lookup, Package, Thing, either
from patchkit._static.symbols.mappings import find_entry, known_entries
from patchkit._static.symbols.resolver import Resolver
from patchkit._static.symbols.texts import TextIndex

_MOST_HOMES = 3
_MOST_OLDER = 2
_STORE = re.compile(r"self\.(\w+) *(?::[^\n=]*)?=(?!=)")


class Body(NamedTuple):
    """The source of a symbol's definition."""

    text: str
    nodes: list[ast.AST]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.nodes)


def body_of(parts: Sequence[Defined]) -> Body:
    """The body that these definitions make up."""
    return Body("\n".join(map(_text, parts)), [part.node for part in parts])


class SourceFacts:
    """Answers questions about one source tree."""

    def __init__(self, tree: Tree, older: Callable[[], Iterable[SourceFacts]] = tuple) -> None:
        """``older`` gives the releases before this one, the newest first."""
        self.tree, self.older = tree, older
        self.resolver = Resolver(tree)
        self.index = cache(partial(TextIndex, tree))
        self._hints: dict[Target, str] = {}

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
        """``module:name`` out of ``module.name.more``; ``None`` if it starts at no module."""
        found, module = self.resolver.lookup(symbol.module), symbol.module
        for name in symbol.path:
            if not found.things:
                return None
            found = self.resolver.descend(found, [name])
            if not (len(found.things) == 1 and isinstance(found.things[0], Package)):
                return Target(module, (name,))
            module = found.things[0].name
        return None

    def first_missing(self, symbol: Target) -> Target:
        """The outermost package, module or name on the way to it that is not there."""
        found = Target(symbol.module.partition(".")[0])
        for name in [*symbol.module.split(".")[1:], *symbol.path]:
            inner, module = Target(found.module, (*found.path, name)), f"{found.module}.{name}"
            facts = next((f for f in chain([self], self.older()) if f.find(inner).things), self)
            is_named = f"{symbol.module}.".startswith(f"{module}.")
            found = Target(module) if is_named or facts.is_module(inner, module) else inner
            if self.exists(found) is False:
                return found
        return symbol

    def body(self, symbol: Target) -> Body | None:
        """The symbol's definition, where it is in the tree. A whole module has none."""
        parts = [thing for thing in self.find(symbol).things if isinstance(thing, Defined)]
        return body_of(parts) if parts else None

    def hint(self, symbol: Target) -> str:
        if symbol not in self._hints:
            package = symbol.module.partition(".")[0]
            self._hints[symbol] = self.moved(symbol, package) or self.nearest(symbol)
        return self._hints[symbol]

    def moved(self, symbol: Target, package: str) -> str:
        """A clause that says where in the package the symbol is now, or nothing."""
        if symbol.module.partition(".")[0] != package:
            return ""
        if symbol.path and self.resolver.lookup(symbol.module, symbol.path[:1]).exists:
            # The class or mapping is still here; a method may have become a function.
            function = Target(symbol.module, symbol.path[-1:])
            is_member = len(symbol.path) > 1 and not symbol.is_entry
            return f"there is a {function} now" if is_member and self.find(function).exists else ""
        homes = self.new_homes(symbol)
        if not homes and symbol.path[1:]:
            homes = self.new_homes(symbol := Target(symbol.module, symbol.path[:1]))
            subject = symbol.name
        else:
            subject = "it"
        places = " or ".join(map(str, homes))
        if not homes:
            return ""
        # Without a release that had it, nothing shows that the two are the same thing.
        return (
            f"{subject} now lives at {places}" if self.last_with(symbol) else f"there is a {places}"
        )

    def last_with(self, symbol: Target) -> SourceFacts | None:
        """The newest of the older releases that had the symbol."""
        olders = self._spelling(symbol.module, (*symbol.path, "")[0])
        return next((older for older in olders if older.find(symbol).things), None)

    def new_homes(self, symbol: Target) -> list[Target]:
        """The places to which a missing symbol may have moved.

        A different definition of the same name that an older release already had does not count.
        """
        before, package = self.last_with(symbol), symbol.module.partition(".")[0]

        def is_namesake(place: Target) -> bool:
            if before is None or not (things := before.find(place).things):
                return False
            return things != before.find(symbol).things

        candidates = self.index(package).candidates(symbol, is_namesake)
        return (
            [p for p in candidates if self.find(p).exists] if len(candidates) <= _MOST_HOMES else []
        )

    def nearest(self, symbol: Target) -> str:
        """A clause that names the closest name to the symbol's first missing part, or nothing."""
        found = self.resolver.lookup(symbol.module)
        if not found.things:
            folder, _, leaf = symbol.module.replace(".", "/").rpartition("/")
            beside = _modules_in(self.tree, folder)
            for older in self.older():
                if leaf in (before := _modules_in(older.tree, folder)):
                    return successor(leaf, beside - before)
            return nearest(leaf, beside)
        for depth, name in enumerate(symbol.path):
            inner = self.resolver.descend(found, [name])
            if not inner.things:
                return self.renamed(Target(symbol.module, symbol.path[:depth]), name)
            found = inner
        mappings = (thing for thing in found.things if isinstance(thing, Defined))
        return nearest(symbol.name, (str(key) for m in mappings for key in known_entries(m)))

    def renamed(self, holder: Target, name: str) -> str:
        """A clause that names the member closest to a missing one, or nothing.

        If an older release had the member, only names that are new since then count.
        """
        names = self._members(holder)
        for older in self._spelling(holder.module, "" if holder.path else name):
            if name in (before := older._members(holder)):
                return successor(name, names - before)
        return nearest(name, names)

    def _spelling(self, module: str, word: str) -> Iterator[SourceFacts]:
        """The newest older releases whose module has the word. Few, since each will be parsed."""
        sources = ((older, older.tree.source_of(module)) for older in self.older())
        whole = re.compile(rf"{re.escape(word)}\b".encode())
        found = (older for older, source in sources if source and whole.search(source[1]))
        return islice(found, _MOST_OLDER)

    def _members(self, holder: Target) -> set[str]:
        found = self.find(holder)
        if cls := found.only_class():
            return {name for base in self.resolver.mro(cls) for name in _spelt_in(base)}
        first = next(iter(found.things), None)
        module = self.resolver.module(first.name) if isinstance(first, Package) else None
        return {*module.scope.names, *module.scope.annotated} if module else set()


def _spelt_in(cls: Thing) -> set[str]:
    """The members of one class, found without compiling its methods."""
    if not (isinstance(cls, Defined) and isinstance(cls.node, ast.ClassDef)):
        return set()
    scope = cls.module.scope_of(cls.node)
    text = "\n".join(cls.module.lines[cls.node.lineno : cls.node.end_lineno])
    return {*scope.names, *scope.annotated, *_STORE.findall(text)}


def _modules_in(tree: Tree, folder: str) -> set[str]:
    return {name.removesuffix(".py") for name in tree.entries(folder)} if folder else set()


def _text(part: Defined) -> str:
    node = part.node
    assert isinstance(node, ast.stmt | ast.expr)
    first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
    return textwrap.dedent("\n".join(part.module.lines[first - 1 : node.end_lineno]))
