"""Makes one module path importable as another module."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from patchkit._errors import Refusal
from patchkit._runtime.imports.inspection import OwnFinder, find, namespace_of
from patchkit._runtime.imports.watcher import WATCHER


@dataclass(eq=False)
class ModuleAlias:
    """A module path that stands for another."""

    label: str
    name: str
    real: str
    missing_parents: tuple[str, ...]
    plain_parent: str | None
    """A parent that is no package, and so needs a ``__path__`` before it can have children."""

    def open_parent(self, name: str) -> None:
        if name in sys.modules:
            namespace_of(sys.modules[name]).setdefault("__path__", _NO_FOLDERS)


_NO_FOLDERS: list[str] = []


class AliasFinder(OwnFinder):
    """The ``sys.meta_path`` finder that serves every module alias."""

    def __init__(self) -> None:
        self._aliases: dict[str, ModuleAlias] = {}
        self._parents: set[str] = set()

    def real_name(self, name: str) -> str:
        """The module that a path stands for. An aliased package brings its submodules along."""
        # Every import comes through here, and nearly all can be told apart without the loop.
        prefix = name if name.startswith(tuple(self._aliases)) else ""
        while prefix:
            if alias := self._aliases.get(prefix):
                return alias.real + name[len(prefix) :]
            prefix = prefix.rpartition(".")[0]
        return name

    def prepare(self, label: str, name: str, real: str) -> ModuleAlias | None:
        """Work out an alias; ``None`` where the path is importable without it."""
        real = self.real_name(real)
        if rival := self._aliases.get(name):
            if rival.real == real:
                return None
            raise Refusal(f"{rival.label} has already made {name} an alias of {rival.real}")
        found = find(name)
        if found.name == name and name not in self._parents and not found.is_leftover:
            return None
        if find(real).name != real:
            raise Refusal(f"neither {name} nor {real}, which it should stand for, exists")
        parts = name.split(".")
        parents = (".".join(parts[:depth]) for depth in range(1, len(parts)))
        missing = tuple(p for p in parents if len(p) > len(found.name) or p in self._parents)
        plain = found.name if found.name and not found.search_path else None
        return ModuleAlias(label, name, real, missing, None if plain in missing else plain)

    def add(self, alias: ModuleAlias) -> None:
        if rival := self._aliases.get(alias.name):
            raise Refusal(f"{rival.label} has already made {alias.name} an alias of {rival.real}")
        _unload(alias.name)
        self._aliases[alias.name] = alias
        self._parents.update(alias.missing_parents)
        self.install()

    def remove(self, alias: ModuleAlias) -> None:
        if self._aliases.get(alias.name, alias) is not alias:
            return
        for name in list(sys.modules):
            inside = name == alias.name or name.startswith(f"{alias.name}.")
            if inside and sys.modules[name] is sys.modules.get(self.real_name(name)):
                _unload(name, unbind=name == alias.name)
        self._aliases.pop(alias.name, None)
        others = self._aliases.values()
        self._parents = {parent for other in others for parent in other.missing_parents}
        for parent in reversed(alias.missing_parents):
            if parent not in self._parents:
                _unload(parent)
        if alias.plain_parent:
            WATCHER.forget(alias.open_parent)
            namespace = namespace_of(sys.modules.get(alias.plain_parent))
            still_needed = any(other.plain_parent == alias.plain_parent for other in others)
            if namespace.get("__path__") is _NO_FOLDERS and not still_needed:
                del namespace["__path__"]
        if not self._aliases:
            self.uninstall()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        real = self.real_name(name)
        if real != name:
            return ModuleSpec(name, _AliasLoader(real)) if find(real).name == real else None
        if name in self._parents:
            return ModuleSpec(name, _EmptyLoader(), is_package=True)
        return None


class _EmptyLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: the stand-in for a missing parent package has no body."""


class _AliasLoader(Loader):
    """Gives importlib a placeholder to set the alias's spec on, then swaps the real module in."""

    def __init__(self, real: str) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        real = importlib.import_module(self._real)
        stand_in = ModuleType(spec.name)
        # Another thread may catch the stand-in during the moment that it is in sys.modules.
        vars(stand_in)["__getattr__"] = lambda name: getattr(real, name)
        return stand_in

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self._real]


def _unload(name: str, *, unbind: bool = True) -> None:
    module = sys.modules.pop(name, None)
    parent, _, tail = name.rpartition(".")
    namespace = namespace_of(sys.modules.get(parent))
    if unbind and module is not None and namespace.get(tail) is module:
        del namespace[tail]


ALIASES = AliasFinder()
