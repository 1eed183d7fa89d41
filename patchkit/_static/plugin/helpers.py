"""Patch helpers: a plugin's own functions and classes that make patches for their callers.

A function is one if its parameters reach the owner of a ``setattr`` whose name is not fixed.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function, dotted, last_name
from patchkit._static.plugin.names import spelling
from patchkit._static.symbols.lookups import Defined
from patchkit._static.symbols.resolver import Resolver


class Helper(NamedTuple):
    """Which of a helper's parameters decide the three arguments of its ``setattr``."""

    parameters: tuple[str, ...]
    """Those that it takes by position. There are none for a helper that is only configured."""
    owner: frozenset[str] = frozenset()
    name: frozenset[str] = frozenset()
    value: frozenset[str] = frozenset()
    copies_members: bool = False
    """It goes through a class's ``__dict__``, and sets each member on the owner."""

    def arguments(self, call: ast.Call, among: Collection[str]) -> list[ast.expr]:
        """The arguments of a call that go to these parameters."""
        if self == CONFIGURED:
            return [*call.args, *(keyword.value for keyword in call.keywords)]
        named = [*zip(self.parameters, call.args, strict=False)]
        named += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
        return [argument for name, argument in named if name in among]


CONFIGURED = Helper(())
"""A helper from ``[tool.patchkit]``. It takes the owner, the name and the value in that order."""


class Helpers:
    """Finds out which of a plugin's symbols are patch helpers."""

    def __init__(self, resolver: Resolver, configured: Collection[Target] = ()) -> None:
        self._resolver, self._configured = resolver, set(map(spelling, configured))
        self._known: dict[ast.AST, Helper | None] = {}

    def function(self, symbol: Target) -> Helper | None:
        """What a call of the symbol patches, if it is a helper."""
        found = self._definition(symbol)
        if self._is_configured(symbol, found):
            return CONFIGURED
        return self._summary(found) if found else None

    def is_overlay_base(self, symbol: Target) -> bool:
        """Whether ``class P(symbol[Owner])`` is there to have its members copied to ``Owner``."""
        found = self._definition(symbol)
        if self._is_configured(symbol, found):
            return True
        if not (found and isinstance(found.node, ast.ClassDef)):
            return False
        is_subscriptable = "__class_getitem__" in found.module.scope_of(found.node).names
        sets = any(not isinstance(name, ast.Constant) for _, name, _ in _setattrs(found.node))
        return is_subscriptable and sets

    def _definition(self, symbol: Target) -> Defined | None:
        things = self._resolver.lookup(symbol.module, symbol.path).things
        return things[0] if len(things) == 1 and isinstance(things[0], Defined) else None

    def _is_configured(self, symbol: Target, found: Defined | None) -> bool:
        home = found and f"{found.module.name}.{getattr(found.node, 'name', '')}"
        return not self._configured.isdisjoint([spelling(symbol), home])

    def _summary(self, found: Defined) -> Helper | None:
        if found.node not in self._known:
            self._known[found.node] = None  # stops the recursion if it calls itself
            if isinstance(found.node, Function) and "setattr(" in found.module.text:
                self._known[found.node] = self._follow(found.module, found.node)
        return self._known[found.node]

    def _follow(self, module: Module, function: Function) -> Helper | None:
        flow, own = (
            _Flow(function),
            {a.arg for a in ast.walk(function.args) if isinstance(a, ast.arg)},
        )
        writes = [[flow.of(part) for part in parts] for parts in _setattrs(function)]
        writes = [write for write in writes if write[1]]
        copies = any(_lists_members(node) for node in ast.walk(function))
        for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
            if (path := dotted(call.func)) and (
                inner := self.function(Target(module.name, tuple(path)))
            ):
                groups = (inner.owner, inner.name, inner.value)
                writes.append([flow.of(*inner.arguments(call, group)) for group in groups])
                copies |= inner.copies_members
        writes = [write for write in writes if write[0] & own]
        if not writes:
            return None
        owner, name, value = (
            frozenset(own & set().union(*each)) for each in zip(*writes, strict=True)
        )
        positional = tuple(a.arg for a in (*function.args.posonlyargs, *function.args.args))
        return Helper(positional, owner, name, value, copies)


class _Flow:
    """The parameters from which each variable of a function, and of those inside it, is made."""

    def __init__(self, function: Function) -> None:
        self._parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        self._sources: dict[str, set[str]] = defaultdict(set)
        for node in ast.walk(function):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For):
                value = node.iter if isinstance(node, ast.For) else node.value
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name in _names(*targets, context=ast.Store) if value else ():
                    self._sources[name] |= _names(*filter(None, [value]))

    def of(self, *nodes: ast.expr) -> set[str]:
        found = list(_names(*nodes))
        for name in found:
            found += self._sources[name].difference(found)
        return self._parameters.intersection(found)


def _names(*nodes: ast.expr, context: type = ast.Load) -> set[str]:
    every = (node for top in nodes for node in ast.walk(top))
    return {node.id for node in every if isinstance(node, ast.Name) and type(node.ctx) is context}


def _setattrs(scope: ast.AST) -> Iterator[list[ast.expr]]:
    calls = (node for node in ast.walk(scope) if isinstance(node, ast.Call))
    return (call.args for call in calls if last_name(call) == "setattr" and len(call.args) == 3)


def _lists_members(node: ast.AST) -> bool:
    parts = ast.walk(node.iter) if isinstance(node, ast.For) else ()
    return any(last_name(part) in ("__dict__", "vars", "dir", "getmembers") for part in parts)
