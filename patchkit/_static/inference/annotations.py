"""The values that an annotation allows."""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress

from patchkit._static.inference.values import (
    UNKNOWN,
    Container,
    Instance,
    Values,
    is_class,
    tuple_of,
    union,
)
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import last_name
from patchkit._static.symbols.lookups import Defined, Thing

_TRANSPARENT = frozenset({"Annotated", "ClassVar", "Final", "InitVar", "SkipValidation"})
_MAPPINGS = frozenset({"dict", "defaultdict", "mapping", "mutablemapping", "ordereddict"})
_SEQUENCES = frozenset(
    {"collection", "deque", "frozenset", "iterable", "iterator", "list", "sequence", "set"}
)
_DEEPEST = 8

Resolve = Callable[[Module, ast.expr], tuple[Thing, ...]]


def allowed(module: Module, node: ast.expr | None, resolve: Resolve, depth: int = 0) -> Values:
    """The values that an annotation allows."""

    def inner(part: ast.expr, home: Module = module) -> Values:
        return allowed(home, part, resolve, depth + 1)

    def named(thing: Thing) -> Values:
        if is_class(thing):
            return (Instance(thing._replace(exact=True)),)
        if isinstance(thing, Defined) and (alias := assigned_value(thing.node)):
            return inner(alias, thing.module)
        return UNKNOWN

    if node is None or depth > _DEEPEST:
        return UNKNOWN
    if isinstance(node, ast.Constant):
        if node.value is None:
            return ()
        with suppress(SyntaxError, ValueError):
            return inner(ast.parse(str(node.value).strip(), mode="eval").body)
        return UNKNOWN
    if isinstance(node, ast.BinOp):
        return union(inner(node.left), inner(node.right))
    if isinstance(node, ast.Subscript):
        arguments = list(getattr(node.slice, "elts", [node.slice]))
        return _generic(last_name(node.value), arguments, inner) or inner(node.value)
    if isinstance(node, ast.Call):  # a TypeVar says little: it stands for some subclass
        bounds = (inner(keyword.value) for keyword in node.keywords if keyword.arg == "bound")
        return union(*bounds, UNKNOWN)
    return union(*map(named, resolve(module, node))) or UNKNOWN


def _generic(name: str, arguments: list[ast.expr], inner: Callable[[ast.expr], Values]) -> Values:
    kind = name.lower()
    if not arguments:
        return UNKNOWN
    if name in ("Optional", "Union"):
        return union(*map(inner, arguments))
    if name in _TRANSPARENT:
        return inner(arguments[0])
    if kind == "type":
        return tuple(v.cls if isinstance(v, Instance) else v for v in inner(arguments[0]))
    if kind in _MAPPINGS:
        return (Container(inner(arguments[0]), inner(arguments[-1])),)
    if kind in _SEQUENCES or (kind == "tuple" and getattr(arguments[-1], "value", None) is ...):
        return (Container(inner(arguments[0]), inner(arguments[0])),)
    if kind == "tuple" and not any(isinstance(part, ast.Starred) for part in arguments):
        return (tuple_of(*map(inner, arguments)),)
    return ()
