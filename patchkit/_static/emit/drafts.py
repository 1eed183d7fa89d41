"""Decides, for each hand-made patch, what its declaration says and whether it may be switched on.

It is on only where it is certain to do the same: the plugin always makes it, once, at the top level
of a module that it imports, with a value that has a lasting name.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from patchkit._declare import Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import NamedRow
from patchkit._static.emit.near_copies import suggested_edits
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.syntax import dotted, last_name
from patchkit._static.plugin.names import spelling
from patchkit._static.plugin.sites import Site, Unit
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts


@dataclass(eq=False)
class Draft:
    """One hand-made patch on its way to being written."""

    row: NamedRow
    change: str | None
    """As source text; ``None`` where it cannot be declared, so that only a comment is left."""
    off: str = ""
    """Why it is not switched on."""
    edits: list[tuple[str, str]] = field(default_factory=list)


class Drafter:
    """Drafts the patches of one import root."""

    def __init__(
        self,
        root: ImportRoot,
        rows: Sequence[NamedRow],
        hosts: Sequence[SourceFacts],
        entry_points: Sequence[str],
    ) -> None:
        self._root, self._hosts = root, hosts
        modules = {scan.module for scan in root.scans}
        self._rows = [row for row in rows if row.site.module in modules]
        self._top_level = {
            getattr(line, "value", line) if isinstance(line, ast.Expr) else line
            for module in modules
            for line in module.node.body
        }
        self._imported = self._imported_modules(entry_points)
        self._patched = Counter(_path(row.target) for row in rows)
        self._owners = {path[:depth] for path in self._patched for depth in range(len(path))}
        self._named = {
            spelling(site.target)
            for scan in root.scans
            for site in scan.sites
            if site.kind == "import"
        }
        self._stored = {
            name
            for scan in root.scans
            for name, uses in scan.stores.items()
            if any(use.how == "attribute" for use in uses)
        }
        self._stored |= {
            name
            for m in modules
            for names in re.findall(r"\bglobal (.*)", m.text)
            for name in re.findall(r"\w+", names)
        }

    def drafts(self) -> Iterator[Draft]:
        """A draft for each patch, in the order of the files."""
        for row in self._rows:
            symbol, literal = self._value(row.site)
            if not (symbol or literal):
                yield Draft(row, None, "its value has no lasting name; give it one")
            elif row.site.how == "module":
                change = f'AliasModule("{spelling(symbol)}")' if symbol else None
                yield Draft(row, change, "AliasModule applies only where the path does not exist")
            else:
                kind = (
                    "Add"
                    if all(self._lacks(host, row.target) for host in self._hosts)
                    else "Replace"
                )
                value = f'Ref("{symbol}")' if symbol else literal
                off = next(self._doubts(row, kind, symbol), "")
                yield Draft(row, f"{kind}({value})", off, self._edits(row.target, symbol))

    def _imported_modules(self, entry_points: Sequence[str]) -> set[str]:
        """The modules that importing the plugin or calling its entry points always imports."""
        plugin = self._root.plugin
        units = [
            Unit(s.module.name)
            for s in self._root.scans
            if "." not in s.module.name
            and (s.module.path.endswith("__init__.py") or len(self._root.scans) == 1)
        ]
        for point in entry_points:
            module, _, function = point.partition(":")
            units += [
                *plugin.units(Target(module.strip()), True),
                Unit(module.strip(), function.strip()),
            ]
        seen = set(units)
        for unit in units:
            scan = plugin.scan(unit.module)
            for edge in scan.edges.get(unit, ()) if scan else ():
                if edge.is_import and edge.is_always:
                    units += (
                        fresh := [u for u in plugin.units(edge.destination, True) if u not in seen]
                    )
                    seen.update(fresh)
        return {unit.module for unit in units if not unit.name}

    def _value(self, site: Site) -> tuple[Target | None, str]:
        """The symbol that the patch installs, or else its literal."""
        node, module = site.value, site.module
        if isinstance(node, ast.Constant) and node.value is not ...:
            return None, ast.unparse(node)
        path = dotted(node) if node else []
        binding = module.scope.names.get(path[0]) if path else None
        is_local = (
            site.frame and any(path[0] in f.bindings for f in site.frame.chain()) if path else False
        )
        if (
            site.source
            and site.source.path
            and (is_local or (binding and len(binding.origins) == 1))
        ):
            return site.source, ""
        if site.source and site.how == "module":
            return site.source, ""
        if is_local or not (binding and binding.certain and is_dotted_name(module.name)):
            return None, ""
        # The name must hold at the end of the module what it held at this line.
        origin, *others = binding.origins
        is_final = not others and (site.frame or getattr(origin, "lineno", site.line) < site.line)
        return (Target(module.name, tuple(path)) if is_final else None), ""

    def _lacks(self, host: SourceFacts, target: Target) -> bool:
        exists = host.exists(target) if host.covers(target) else True
        if exists is None and not target.is_entry:  # a decorator that adds it would name it
            whole = re.compile(rf"\b{target.name}\b")
            texts = host.index(target.module.partition(".")[0]).texts_with(target.name)
            return not any(whole.search(text) for _, text in texts)
        return exists is False

    def _doubts(self, row: NamedRow, kind: str, symbol: Target | None) -> Iterator[str]:
        """The ways in which the declaration might not do what the hand-made patch does."""
        site, target, path = row.site, row.target, _path(row.target)
        if site.unit.name or site.guards or site.node not in self._top_level:
            yield "the plugin makes it only in a function, in a block or under a condition"
        if site.module.name not in self._imported:
            yield f"nothing shows that the plugin always imports {site.module.name}"
        if isinstance(site.node, ast.Call) and last_name(site.node) not in ("setattr", "update"):
            yield f"it is made by {last_name(site.node)}(), which may do more or less than assign"
        if (
            self._patched[path] > 1
            or path in self._owners
            or any(path[:n] in self._patched for n in range(len(path)))
        ):
            yield "the plugin also patches the same target, a part of it or its owner"
        if spelling(target) in self._named and kind == "Replace":
            yield "the plugin also reads the target, and may mean the original"
        if symbol and (symbol.name in self._stored or not self._root.plugin.facts.covers(symbol)):
            yield "its value may be another by the time that the declaration is applied"
        if kind == "Replace" and not all(outcome.present for outcome in row.outcomes):
            yield "its target is not known to be in every release"
        ours = symbol and routine_of(
            self._root.plugin.resolver, self._root.plugin.facts.find(symbol)
        )
        for host in self._hosts if ours else ():
            theirs = routine_of(host.resolver, host.find(target))
            if ours and theirs and ours.form != theirs.form and len(target.path) > 1:
                yield f"the engine would make its value a {theirs.form}, as the original is"

    def _edits(self, target: Target, symbol: Target | None) -> list[tuple[str, str]]:
        things = [
            self._hosts[-1].find(target).things,
            self._root.plugin.facts.find(symbol).things if symbol else (),
        ]
        nodes = [each[0].node for each in things if len(each) == 1 and is_function(each[0])]
        return suggested_edits(*nodes) if len(nodes) == 2 else []  # type: ignore[arg-type]


def _path(target: Target) -> tuple[object, ...]:
    return (*spelling(target).split("."), *[(target.key,)] * target.is_entry)
