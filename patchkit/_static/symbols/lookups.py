"""What a lookup in source can find."""

from __future__ import annotations

import ast
import importlib
from collections import namedtuple
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from patchkit._static.parsing.modules import Module

# These are looked at directly: they are not the host, and harmless to import.
_STANDARD_MODULES = frozenset(
    {"abc", "builtins", "collections", "collections.abc", "contextlib", "ctypes", "enum", "typing"}
)
_NAMED_TUPLE = namedtuple("_NAMED_TUPLE", ())


def standard_module(name: str) -> ModuleType | None:
    """The standard module of this name, if it is one of the few that are safe to import."""
    name = "typing" if name == "typing_extensions" else name
    return importlib.import_module(name) if name in _STANDARD_MODULES else None


class Defined(NamedTuple):
    """A function, class, assignment or mapping entry in the tree."""

    module: Module
    node: ast.AST
    exact: bool = True
    """False where a base class outside the tree may hide it."""


class Package(NamedTuple):
    """A module in the tree."""

    name: str


class Outside(NamedTuple):
    """Something whose source is not in the tree."""

    name: str

    def standard_class(self) -> type | None:
        module, _, name = self.name.rpartition(".")
        found = getattr(standard_module(module), name, None)
        if found and name == "NamedTuple":
            return _NAMED_TUPLE
        found = getattr(found, "__origin__", found)
        return found if isinstance(found, type) else None


Thing = Defined | Package | Outside


class Lookup(NamedTuple):
    """The outcome of looking for a name: whether it exists, and what it may be."""

    exists: bool | None
    things: tuple[Thing, ...] = ()
    doubt: str = ""
    """Why ``exists`` is ``None``."""

    def only_class(self) -> Defined | None:
        first = self.things[0] if len(self.things) == 1 else None
        return (
            first if isinstance(first, Defined) and isinstance(first.node, ast.ClassDef) else None
        )


MISSING = Lookup(False)


def unknown(doubt: str) -> Lookup:
    """A lookup that the source does not settle, with the reason."""
    return Lookup(None, doubt=doubt)


def either(lookups: Iterable[Lookup]) -> Lookup:
    """Combine the outcomes of alternatives, of which the source does not say which holds."""
    lookups = list(lookups)
    if len(lookups) == 1 and (lookups[0].exists is not None or lookups[0].doubt):
        return lookups[0]
    things = tuple(dict.fromkeys(thing for lookup in lookups for thing in lookup.things))
    answers = {lookup.exists for lookup in lookups}
    if answers in ({True}, {False}):
        return Lookup(answers.pop(), things)
    doubts = (lookup.doubt for lookup in lookups if lookup.doubt)
    return Lookup(None, things, next(doubts, "it depends on a branch taken at run time"))
