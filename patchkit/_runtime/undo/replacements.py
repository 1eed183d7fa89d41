"""Which globals belong to a replacement, and so must not be rebound as copies.

The globals that it reads are its way to the original. And other modules knew it before it replaced
anything, so a revert must leave it with those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

from patchkit._runtime.attributes.access import is_class, is_module
from patchkit._runtime.imports.inspection import namespace_of

Site = tuple[int, str]
"""A global: the ``id`` of a module's namespace, and a name in it."""


def own_references(value: object, target_module: str) -> set[Site]:
    """The globals named by the value's code and by the helpers that it calls in its own package."""
    home = _module_name(value.func if type(value) is functools.partial else value)
    package = home.partition(".")[0]
    inside_host = package == target_module.partition(".")[0]

    def is_ours(module: str) -> bool:
        return module == home or (not inside_host and module.partition(".")[0] == package)

    sites: set[Site] = set()
    seen: set[int] = set()
    queue: list[Any] = [value]
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is not FunctionType:
            if not is_class(item) or is_ours(_module_name(item)):
                queue.extend(_parts(item))
            continue
        queue.extend(_closure(item))
        if not is_ours(item.__globals__.get("__name__", "")):
            continue
        names = set(_names(item.__code__))
        helpers = [item.__globals__.get(name) for name in names]
        modules = [namespace_of(m) for m in helpers if is_module(m)]
        for namespace in [item.__globals__, *modules]:
            if is_ours(namespace.get("__name__", "")):
                sites.update((id(namespace), name) for name in names if name in namespace)
                queue.extend(namespace[name] for name in names if name in namespace)
    return sites


def _module_name(value: object) -> str:
    if type(value) is FunctionType or is_class(value) or type(value) is MethodType:
        return value.__module__ or ""
    inner = next(_parts(value), None)
    return _module_name(inner) if inner is not None else ""


def _parts(item: Any) -> Iterator[object]:
    """The code that using an object other than a plain function can run."""
    if is_class(item):
        yield from (*vars(item).values(), *item.__bases__)
    elif type(item) in (staticmethod, classmethod, MethodType):
        yield item.__func__
    elif type(item) is property:
        yield from (item.fget, item.fset, item.fdel)
    elif type(item) in (functools.partial, functools.cached_property):
        yield item.func
    elif not is_module(item):
        yield namespace_of(item).get("__wrapped__", type(item))


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@dataclass
class Replacement:
    """A value that replaces another, with the globals that held it beforehand."""

    value: Any
    earlier_modules: Collection[str]
    """What was loaded when it was applied."""

    unsearched_modules: Collection[str] | None = None
    """Those of them that the search for ``homes`` has left out; ``None`` before that search."""

    homes: set[Site] = field(default_factory=set)

    def is_at_home(self, module: str, site: Site, slot_name: str) -> bool:
        unsearched = self.unsearched_modules
        return (
            site in self.homes
            or not callable(self.value)
            or getattr(self.value, "__name__", None) == site[1] != slot_name
            or module in (self.earlier_modules if unsearched is None else unsearched)
        )


class Replacements:
    """Every replacement of this process, by identity."""

    def __init__(self) -> None:
        self._by_identity: dict[int, Replacement] = {}
        self._modules: frozenset[str] = frozenset()

    def get(self, value: object) -> Replacement | None:
        return self._by_identity.get(id(value))

    def add(self, value: object) -> None:
        if id(value) not in self._by_identity:
            self._by_identity[id(value)] = Replacement(value, self._loaded_modules())

    def discard(self, value: object) -> None:
        self._by_identity.pop(id(value), None)

    def forget_modules(self) -> None:
        self._modules = frozenset()

    def _loaded_modules(self) -> frozenset[str]:
        """The names of the loaded modules. Patches applied between two imports share a snapshot."""
        if len(self._modules) != len(sys.modules):
            self._modules = frozenset(sys.modules)
        return self._modules
