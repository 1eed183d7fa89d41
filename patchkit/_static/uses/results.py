"""``unpack``: a result must have the shape that the plugin takes it to have."""

from __future__ import annotations

import ast
import re

from patchkit._checks.findings import Finding, Kind
from patchkit._static.inference.expressions import returned_expressions
from patchkit._static.inference.frames import call_behind
from patchkit._static.inference.values import (
    Container,
    Instance,
    Method,
    Value,
    is_function,
    part_of,
)
from patchkit._static.parsing.syntax import Function, last_name, literal_key
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.lookups import Defined
from patchkit._static.uses.attributes import holder
from patchkit._static.uses.calls import callee_of, with_subclasses
from patchkit._static.uses.context import AuditContext
from patchkit._static.uses.rules import CheckResult, Problem, Rule


class ResultRule(Rule):
    """A result that is unpacked, indexed or used as one object must have that shape."""

    kind, forms, error = "unpack", ("result",), ValueError

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        node = use.node
        source = getattr(node, "iter", None) or getattr(node, "left", None) or vars(node)["value"]
        call = call_behind(use.module, use.frame, source)
        assert call
        values = list(with_subclasses(context, context.values(use, call.func)))
        callees = [value for value in values if isinstance(value, Method) or is_function(value)]
        first = callee_of(context, callees[0]) if callees else None
        if not (first and first.is_hosts):
            return None
        measure = _item_lengths if isinstance(node, ast.For) else lengths
        found = [measure(context, callee) for callee in callees]
        if not all(found):
            return None
        possible = set().union(*found)
        result = CheckResult(
            first.target, declaration=first.home and context.declaration(first.home)
        )
        wanted = _misuse(node, possible)
        is_record = any(
            isinstance(v, Instance) for c in callees for v in context.inference.result(c)
        )
        if isinstance(node, ast.Attribute | ast.BinOp) and (not wanted or is_record):
            return None
        if not wanted:
            return result
        is_patched = context.is_patched(first.target, call)
        finding = context.finding(
            Kind.UNPACK,
            "{subject} returns {found} in {host}, and {wanted}",
            first.target.qualname,
            wanted=wanted,
            found=("items of " if isinstance(node, ast.For) else "") + spell_lengths(possible),
            certain=len(callees) == len(values) and first.routine.exact and not is_patched,
        )
        return result._replace(problems={"length": Problem(finding, not is_patched)})


def _misuse(node: ast.AST, possible: set[int]) -> str:
    """What the node does that fails on a result of each of these lengths, or nothing."""
    if isinstance(node, ast.Assign | ast.For):
        names = getattr(node.target if isinstance(node, ast.For) else node.targets[0], "elts", [])
        has_star = any(isinstance(name, ast.Starred) for name in names)
        fits = len(names) in possible or (has_star and max(possible) >= len(names) - 1)
        return "" if fits else f"{len(names)} are unpacked"
    if isinstance(node, ast.Subscript):
        index = int(literal_key(node.slice) or 0)
        return "" if index < max(possible) else f"item {index} is read"
    if 0 in possible or (isinstance(node, ast.Attribute) and hasattr((), node.attr)):
        return ""
    return (
        f".{node.attr} is read from that tuple"
        if isinstance(node, ast.Attribute)
        else "that tuple is an operand"
    )


def result_misfit(
    context: AuditContext, name: str, ours: Method | Defined, original: Method | Defined
) -> Finding | None:
    """How a function that stands in for the host's returns another shape than that one."""
    own, theirs = _definition(ours), _definition(original)
    given, expected = lengths(context, ours), lengths(context, original)
    finding = context.finding(
        Kind.OVERRIDE, "{subject} returns {wanted} in {host}, and the plugin's {found}", name
    )
    if given and expected and given | expected != {0}:
        misfit = finding._replace(wanted=spell_lengths(expected), found=spell_lengths(given))
        return None if given & expected else misfit
    if not theirs.returns:
        return None
    declared = ast.unparse(theirs.returns)
    if _returns_nothing(own):
        is_optional = re.search(r"\b(?:None|Any|Optional|NoReturn)\b", declared)
        return None if is_optional else finding._replace(wanted=declared, found="nothing")
    # Exactly one of the two is a tuple of a fixed length, and the other says what it is instead.
    other = own.returns if expected else theirs.returns
    is_stated = other and not re.search(r"\bAny\b|\||Union|Optional", ast.unparse(other))
    if (
        any(given | expected)
        and is_stated
        and own.returns
        and _shape(own.returns) != _shape(theirs.returns)
    ):
        return finding._replace(wanted=declared, found=ast.unparse(own.returns))
    return None


def _shape(annotation: ast.expr) -> int | None:
    """The length of the tuple that an annotation spells out, if it is fixed."""
    is_tuple = (
        isinstance(annotation, ast.Subscript) and last_name(annotation.value).lower() == "tuple"
    )
    parts = getattr(getattr(annotation, "slice", None), "elts", []) if is_tuple else []
    return len(parts) if parts and ast.unparse(parts[-1]) != "..." else None


def _definition(callee: Method | Defined) -> Function:
    node = (callee.function if isinstance(callee, Method) else callee).node
    assert isinstance(node, Function)
    return node


def _returns_nothing(method: Function) -> bool:
    if returned_expressions(method) or isinstance(method.body[-1], ast.Raise):
        return False
    return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(method))


def _item_lengths(context: AuditContext, callee: Method | Defined) -> set[int]:
    found = {_length(context, item) for item in part_of(context.inference.result(callee), "item")}
    return set() if None in found else {length for length in found if length is not None}


def spell_lengths(possible: set[int]) -> str:
    """The possible lengths of a result, for a message."""
    return " or ".join(f"{length} values" if length else "no tuple" for length in sorted(possible))


def lengths(context: AuditContext, callee: Method | Defined) -> set[int]:
    """The lengths of the tuples that a function returns, with 0 for no tuple; none if unknown."""
    function = callee.function if isinstance(callee, Method) else callee
    assert isinstance(function.node, Function)
    returned = returned_expressions(function.node)
    tuples = [value.elts for value in returned if isinstance(value, ast.Tuple)]
    is_starred = any(isinstance(part, ast.Starred) for parts in tuples for part in parts)
    written = set() if is_starred else set(map(len, tuples))
    if written and len(tuples) == len(returned):
        return written  # an annotation may be out of date
    annotation = function.node.returns
    if annotation and ast.unparse(annotation) in ("None", "bool", "float", "int") and not tuples:
        return {0}
    declared = {_length(context, value) for value in context.inference.result(callee)}
    return set() if None in declared else written | {n for n in declared if n is not None}


def _length(context: AuditContext, value: Value) -> int | None:
    if isinstance(value, Container):
        return None if value.parts is None else len(value.parts)
    if not isinstance(value, Instance):
        return None
    node = context.inference.members(value.cls).node
    if any(last_name(base) == "NamedTuple" for base in node.bases):
        return sum(isinstance(line, ast.AnnAssign) for line in node.body)
    ways = [holder(context, value, name) for name in ("__iter__", "__getitem__")]
    return 0 if ways == [False, False] else None
