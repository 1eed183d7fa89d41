"""What an expression may be. A class, a function or a module is itself a ``Thing``."""

from __future__ import annotations

import ast
from typing import NamedTuple, TypeGuard

from patchkit._static.inference.frames import Step
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.symbols.lookups import Defined, Outside, Thing

ANYTHING = Outside("anything")
"""An unknown value. Among other values, it means that the list may be incomplete."""


class Instance(NamedTuple):
    """An instance of a class."""

    cls: Defined
    is_exact: bool = False
    """True if it cannot be an instance of a subclass."""


class Super(NamedTuple):
    """``super()`` in a method of ``after``, for an instance of ``cls``."""

    cls: Defined
    after: Defined


class Method(NamedTuple):
    """A function that was read from a class or from one of its instances."""

    function: Defined
    owner: Defined
    receiver: Instance | Super | Defined

    @property
    def is_bound(self) -> bool:
        """Whether Python passes the first argument by itself."""
        forms = set(map(last_name, getattr(self.function.node, "decorator_list", ())))
        return "staticmethod" not in forms and (
            "classmethod" in forms or not is_class(self.receiver)
        )


class Container(NamedTuple):
    """A list, mapping, tuple or the like, with what it holds."""

    item: Values
    """What iterating gives."""

    entry: Values
    """What subscripting gives."""

    parts: tuple[Values, ...] | None = None
    """For a tuple of a known length."""


Value = Thing | Instance | Super | Method | Container
Values = tuple[Value, ...]
"""Alternatives. ``None`` is never among them."""

UNKNOWN: Values = (ANYTHING,)


def union(*alternatives: Values) -> Values:
    """All the alternatives, each once."""
    if len(alternatives) == 1:
        return alternatives[0]
    return tuple(dict.fromkeys(value for values in alternatives for value in values))


def is_known(values: Values) -> bool:
    """Whether any alternative is in the source at hand."""
    return any(not isinstance(value, Outside) for value in values)


def is_class(value: object) -> TypeGuard[Defined]:
    """Whether the value is a class in the source at hand."""
    return isinstance(value, Defined) and isinstance(value.node, ast.ClassDef)


def is_function(value: object) -> TypeGuard[Defined]:
    """Whether the value is a function in the source at hand."""
    return isinstance(value, Defined) and isinstance(value.node, Function)


def tuple_of(*parts: Values) -> Container:
    """A tuple with these parts."""
    return Container(union(*parts), union(*parts), parts)


def part_of(values: Values, step: Step) -> Values:
    """What indexing or iterating the values gives."""
    return union(*(_part(value, step) for value in values))


def _part(value: Value, step: Step) -> Values:
    if not isinstance(value, Container):
        return UNKNOWN
    if step == "item" or value.parts is None:
        return value.item
    return value.parts[step] if -len(value.parts) <= step < len(value.parts) else UNKNOWN
