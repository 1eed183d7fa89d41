"""The parameters that calling a class takes, written out or generated from its fields."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from inspect import Parameter, Signature

from patchkit._checks.facts import Routine
from patchkit._static.inference.expressions import Inference
from patchkit._static.inference.members import Members, decorators
from patchkit._static.parsing.syntax import last_name
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.facts import body_of
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.symbols.resolver import Resolver

_MAKES_ONE = re.compile(r"\bdataclass(?:_transform)?\(")
_RECORDS = ("NamedTuple", "Struct")
_FIELDS = ("field", "Field", "get_field")


def constructor(inference: Inference, cls: Defined) -> tuple[Routine, Defined] | None:
    """The signature of calling a class, with ``self`` in it, and the class that defines it."""
    mro = inference.resolver.mro(cls)
    is_record = any(isinstance(c, Outside) and c.name.endswith(_RECORDS) for c in mro)
    is_plain = True
    for base in mro:
        if isinstance(base, Outside):
            standard = base.standard_class()
            if standard is None or standard.__module__ not in ("abc", "typing"):
                return None
            continue
        members = inference.members(base)
        is_generated = is_record or is_dataclass(inference.resolver, members.cls)
        is_plain &= is_generated or not (decorators(base.node) - {"final"})
        is_plain &= "__new__" not in members.scope.names
        if "__init__" in members.scope.names:
            method = members.method("__init__")
            routine = method and node_routine(method, None)
            return (routine._replace(exact=routine.exact and is_plain), base) if routine else None
        if is_generated:
            return _generated(inference, base, is_record, is_plain)
    return None


def is_dataclass(resolver: Resolver, cls: Defined) -> bool:
    """Whether a class is under ``@dataclass``, or under a decorator that makes one."""
    for decorator in getattr(cls.node, "decorator_list", ()):
        if last_name(decorator) == "dataclass":
            return _option(decorator, "init") is not False
        callee = getattr(decorator, "func", decorator)
        for thing in resolver.evaluate(cls.module, callee).things:
            if isinstance(thing, Defined) and _MAKES_ONE.search(body_of([thing]).text):
                return True
    return False


def _generated(
    inference: Inference, cls: Defined, is_record: bool, is_plain: bool
) -> tuple[Routine, Defined]:
    fields: dict[str, Parameter | None] = {}
    home = cls
    for members in reversed(inference.mro(cls)):
        if is_record or is_dataclass(inference.resolver, members.cls):
            fields.update(_fields(members))
            home = members.cls if inference.resolver.is_hosts(members.cls) else home
    parameters = sorted(filter(None, fields.values()), key=lambda parameter: parameter.kind)
    me = Parameter("__self", Parameter.POSITIONAL_ONLY)
    # Skip validation, since pydantic allows a field without a default after one that has it.
    signature = Signature([me, *parameters], __validate_parameters__=False)
    return Routine("function", signature, exact=is_plain), home


def _fields(members: Members) -> Iterator[tuple[str, Parameter | None]]:
    node = members.node
    by_keyword = any(_option(options, "kw_only") for options in (node, *node.decorator_list))
    for line in node.body:
        if not (isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)):
            continue
        name, value, annotation = line.target.id, line.value, ast.unparse(line.annotation)
        is_field = isinstance(value, ast.Call) and last_name(value) in _FIELDS
        if annotation.endswith("KW_ONLY"):
            by_keyword = True
        elif "ClassVar" in annotation or (is_field and _option(value, "init") is False):
            yield name, None
        else:
            has_default = value is not None
            if isinstance(value, ast.Call) and is_field:
                has_default = bool(value.args) or any(
                    (keyword.arg or "default").startswith("default") for keyword in value.keywords
                )
            own = _option(value, "kw_only") if is_field else None
            is_named = by_keyword if own is None else own
            kind = Parameter.KEYWORD_ONLY if is_named else Parameter.POSITIONAL_OR_KEYWORD
            yield name, Parameter(name, kind, default=... if has_default else Parameter.empty)


def _option(node: ast.AST | None, name: str) -> object:
    given = (keyword.value for keyword in getattr(node, "keywords", ()) if keyword.arg == name)
    return getattr(next(given, None), "value", None)
