"""Tracks which local names of a plugin stand for modules and symbols."""

from __future__ import annotations

import ast
from collections import ChainMap
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.parsing.syntax import Function, last_name, literal_key
from patchkit._static.plugin.sites import Guard

SYS_MODULES = Target("sys", ("modules",))


class Meaning(NamedTuple):
    """A symbol that a name stands for wherever the guards around its binding hold."""

    symbol: Target
    guards: tuple[Guard, ...] = ()


Bound = list[Meaning] | Function | ast.Constant | None


class Names:
    """The names of one scope and of those around it. ``None`` hides an outer name."""

    def __init__(self, outer: Names | None = None) -> None:
        self.bound: ChainMap[str, Bound] = outer.bound.new_child() if outer else ChainMap()
        self.modules: set[str] = outer.modules if outer else set()
        """The dotted names that the file imports as modules."""

    def split(self, symbol: Target) -> Target:
        """Move as much of a symbol's path into its module as the file's imports show."""
        for depth in range(len(symbol.path) - 1, 0, -1):
            module = ".".join([symbol.module, *symbol.path[:depth]])
            if module in self.modules:
                return Target(module, symbol.path[depth:], symbol.key)
        return symbol

    def bind(self, name: str, value: Bound, guards: tuple[Guard, ...]) -> None:
        """Bind a name. What other branches have bound it to stays beside the new value."""
        earlier = self.bound.maps[0].get(name)
        others = earlier if isinstance(earlier, list) else []
        others = [meaning for meaning in others if meaning.guards[: len(guards)] != guards]
        if isinstance(value, list):
            value = [Meaning(meaning.symbol, (*guards, *meaning.guards)) for meaning in value]
            self.bound[name] = [*others, *value]
        else:
            self.bound[name] = others or value

    def meanings(self, node: ast.expr | None) -> list[Meaning]:
        """What an expression may stand for, where that follows from imports alone."""
        if isinstance(node, ast.Name):
            found = self.bound.get(node.id)
            return found if isinstance(found, list) else []
        if isinstance(node, ast.Attribute):
            return self.members(node.value, node.attr)
        if isinstance(node, ast.Subscript) and self.means(node.value, SYS_MODULES):
            return self.module_named(node.slice)
        if isinstance(node, ast.Call) and node.args:
            gets_module = self.means(node.func, Target("sys", ("modules", "get")))
            if gets_module or last_name(node) == "import_module":
                return self.module_named(node.args[0])
            if last_name(node) == "getattr" and len(node.args) == 2:
                return self.members(node.args[0], self.key(node.args[1]))
        return []

    def means(self, node: ast.expr, symbol: Target) -> bool:
        """Whether the expression is the symbol, however its import was spelt."""
        return any(spelling(meaning.symbol) == spelling(symbol) for meaning in self.meanings(node))

    def members(self, owner: ast.expr | None, name: str | int | None) -> list[Meaning]:
        if not (isinstance(name, str) and name.isidentifier()):
            return []
        return [
            Meaning(Target(symbol.module, (*symbol.path, name)), guards)
            for symbol, guards in self.meanings(owner)
        ]

    def key(self, node: ast.expr | None) -> str | int | None:
        """A literal, or a name that is bound to one."""
        found = self.bound.get(node.id) if isinstance(node, ast.Name) else node
        return literal_key(found) if isinstance(found, ast.Constant) else None

    def module_named(self, node: ast.expr | None) -> list[Meaning]:
        name = self.key(node)
        return [Meaning(Target(name))] if isinstance(name, str) and is_dotted_name(name) else []


def spelling(symbol: Target) -> str:
    """A symbol as one dotted name. Only the host's source can tell ``a.b:c`` from ``a:b.c``."""
    return ".".join([symbol.module, *symbol.path])
