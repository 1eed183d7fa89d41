"""A plugin and one release of its host, as one body of source."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial

from patchkit._static.files.trees import Tree
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import dotted
from patchkit._static.symbols.lookups import Defined, Lookup, Outside, Thing
from patchkit._static.symbols.resolver import Resolver


class _JoinedTree(Tree):
    def __init__(self, plugin: Tree, host: Tree) -> None:
        self._plugin, self._host = plugin, host

    def holds(self, package: str) -> bool:
        return self._host.holds(package) or self._plugin.holds(package)

    def read(self, path: str) -> bytes | None:
        return self._holder(path).read(path)

    def entries(self, folder: str) -> list[str]:
        return self._holder(folder).entries(folder)

    def _holder(self, path: str) -> Tree:
        is_hosts = self._host.holds(path.partition("/")[0].removesuffix(".py"))
        return self._host if is_hosts else self._plugin


class Joined(Resolver):
    """A resolver over a plugin and its host. It follows only the taken branch of a version test."""

    def __init__(
        self, plugin: Resolver, host: Resolver, decide: Callable[[Module, ast.expr], bool | None]
    ) -> None:
        super().__init__(_JoinedTree(plugin.tree, host.tree))
        self.unreadable = host.unreadable
        self.local_bases: dict[ast.expr, Lookup] = {}
        """The resolved bases of overlays and of classes inside functions, which no module shows."""

        self._plugin, self._host, self._decide = plugin, host, decide
        self._views: dict[Module, Module] = {}
        self._mros: dict[ast.AST, list[Defined | Outside]] = {}
        self._globals: dict[tuple[Module, str], Lookup] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            if self._host.tree.holds(name.partition(".")[0]):
                self._modules[name] = self._host.module(name)
            else:
                found = self._plugin.module(name)
                self._modules[name] = found and self.view(found)
        return self._modules[name]

    def view(self, module: Module) -> Module:
        """A module of the plugin, as it runs under this release."""
        if module not in self._views:
            self._views[module] = module.under(partial(self._decide, module))
        return self._views[module]

    def is_hosts(self, thing: Thing | None) -> bool:
        return isinstance(thing, Defined) and not thing.module.is_view

    def base(self, module: Module, expression: ast.expr) -> Lookup:
        return self.local_bases.get(expression) or super().base(module, expression)

    def declared(self, module: Module, expression: ast.expr) -> Lookup:
        """Like ``evaluate``, but as a type checker sees the module."""
        first, *rest = dotted(expression) or [""]
        if binding := module.scope.for_type_checkers.get(first):
            return self.descend(self._bound(module, binding), rest)
        return self.evaluate(module, expression)

    def mro(self, cls: Defined) -> list[Defined | Outside]:
        if cls.node in self._following:
            return super().mro(cls)
        if cls.node not in self._mros:
            self._mros[cls.node] = super().mro(cls._replace(exact=True))
        return self._mros[cls.node]

    def _global(self, module: Module, name: str) -> Lookup:
        if found := self._globals.get((module, name)):
            return found
        found = super()._global(module, name)
        if found.exists:  # a miss is not cached: it may only mean that the search hit a cycle
            self._globals[module, name] = found
        return found
