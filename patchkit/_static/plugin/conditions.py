"""Decides a plugin's version tests for one release. Any other test is left undecided."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from packaging.version import Version

from patchkit._declare import Host, release_of
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import last_name, literal_key
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.symbols.resolver import Resolver

Relation = Callable[[Any, Any], bool]

_OPERATORS: dict[type, Relation] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# What is left of a helper's name without the host's name and the words "is" and "version".
_HELPERS: dict[str, Relation] = {
    **dict.fromkeys(("", "eq", "equals"), operator.eq),
    **dict.fromkeys(("at_least", "ge", "gte", "since", "equal_or_newer"), operator.ge),
    **dict.fromkeys(("above", "after", "gt", "newer_than", "greater_than"), operator.gt),
    **dict.fromkeys(("below", "before", "lt", "older_than", "less_than"), operator.lt),
    **dict.fromkeys(("at_most", "le", "lte"), operator.le),
}
_PARSERS = frozenset({"Version", "parse", "parse_version", "LooseVersion"})
_DEEPEST = 8


def all_of(answers: Iterable[bool | None]) -> bool | None:
    """``all``, where ``None`` stands for unknown."""
    found = set(answers)
    return False if False in found else (None if None in found else True)


def any_of(answers: Iterable[bool | None]) -> bool | None:
    """``any``, where ``None`` stands for unknown."""
    return negated(all_of(map(negated, answers)))


def negated(answer: bool | None) -> bool | None:
    """``not``, where ``None`` stands for unknown."""
    return None if answer is None else not answer


class Conditions:
    """Decides a plugin's tests of the host's version, for one release."""

    def __init__(self, plugin: Resolver, host: Host) -> None:
        self._plugin, self._host, self._release = plugin, host, host.release

    def decide(self, module: Module, test: ast.expr, depth: int = 0) -> bool | None:
        if depth > _DEEPEST:
            return None
        if isinstance(test, ast.Constant):
            return None if test.value is ... else bool(test.value)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return negated(self.decide(module, test.operand, depth))
        if isinstance(test, ast.BoolOp):
            combine = all_of if isinstance(test.op, ast.And) else any_of
            return combine(self.decide(module, value, depth) for value in test.values)
        if last_name(test) == "TYPE_CHECKING":
            return False
        if isinstance(test, ast.Compare):
            sides = [test.left, *test.comparators]
            steps = zip(sides, test.ops, sides[1:], strict=False)
            return all_of(self._compare(module, *step) for step in steps)
        if isinstance(test, ast.Call) and test.args:
            return self._call(module, test)
        meaning = self._meaning(module, test)
        # A flag that starts as a constant is usually set again somewhere else.
        if meaning is None or isinstance(meaning[1], ast.Constant):
            return None
        return self.decide(*meaning, depth + 1)

    def _compare(self, module: Module, a: ast.expr, op: ast.cmpop, b: ast.expr) -> bool | None:
        sides = [self._release if self._is_host_version(module, x) else None for x in (a, b)]
        if sides[0] and isinstance(op, ast.In | ast.NotIn) and hasattr(b, "elts"):
            found = any_of(self._compare(module, a, ast.Eq(), item) for item in b.elts)
            return found if isinstance(op, ast.In) else negated(found)
        left: object = sides[0] or self._literal(module, a)
        right: object = sides[1] or self._literal(module, b)
        texts = self._text(module, a), self._text(module, b)
        if all(texts):  # Python compares two strings letter by letter
            left, right = texts
        relation = _OPERATORS.get(type(op))
        return relation(left, right) if relation and left and right and any(sides) else None

    def _text(self, module: Module, node: ast.expr, depth: int = 0) -> str | None:
        """An expression's string value, if it is a literal or the host's unparsed version."""
        if isinstance(node, ast.Constant):
            return node.value if isinstance(node.value, str) else None
        if depth < _DEEPEST and (meaning := self._meaning(module, node)):
            return self._text(*meaning, depth + 1)
        things = self._plugin.evaluate(module, node).things
        names = [last_name(node), *(thing.name for thing in things if isinstance(thing, Outside))]
        is_parsed = last_name(node) in _PARSERS or any(name.endswith("_tuple__") for name in names)
        return self._host.version if not is_parsed and self._is_host_version(module, node) else None

    def _call(self, module: Module, call: ast.Call) -> bool | None:
        asked = self._literal(module, call.args[0])
        if self._release is None or asked is None or len(call.args) > 1 or call.keywords:
            return None
        if isinstance(call.func, ast.Attribute) and call.func.attr == "startswith":
            prefix = str(literal_key(call.args[0]))
            is_ours = self._is_host_version(module, call.func.value)
            return str(self._host.version).startswith(prefix) if is_ours else None
        name = last_name(call).lower()
        # A helper that does not name the host may be about any other package.
        if self._host.package not in name:
            return None
        words = name.replace(self._host.package, "").split("_")
        relation = _HELPERS.get("_".join(w for w in words if w not in ("", "is", "version")))
        if relation is operator.eq and "is" not in words and "eq" not in name:
            return None
        return relation(self._release, asked) if relation else None

    def _is_host_version(self, module: Module, node: ast.expr, depth: int = 0) -> bool:
        package = re.escape(self._host.package)
        if isinstance(node, ast.Call) and node.args:
            if last_name(node) in _PARSERS:
                return self._is_host_version(module, node.args[0], depth)
            return last_name(node) == "version" and literal_key(node.args[0]) == self._host.name
        spellings = [ast.unparse(node)]
        spellings += [
            thing.name
            for thing in self._plugin.evaluate(module, node).things
            if isinstance(thing, Outside)
        ]
        attribute = rf"{package}(\._?version)?\.__version(_tuple)?__"
        if any(re.fullmatch(attribute, spelling) for spelling in spellings):
            return True
        meaning = self._meaning(module, node) if depth < _DEEPEST else None
        return meaning is not None and self._is_host_version(*meaning, depth + 1)

    def _literal(self, module: Module, node: ast.expr, depth: int = 0) -> Version | None:
        if isinstance(node, ast.Call) and last_name(node) in _PARSERS and node.args:
            return self._literal(module, node.args[0], depth)
        if isinstance(node, ast.Tuple):
            return release_of(".".join(str(literal_key(item)) for item in node.elts))
        if isinstance(node, ast.Constant):
            return release_of(node.value.rstrip(".")) if isinstance(node.value, str) else None
        meaning = self._meaning(module, node) if depth < _DEEPEST else None
        return self._literal(*meaning, depth + 1) if meaning else None

    def _meaning(self, module: Module, node: ast.expr) -> tuple[Module, ast.expr] | None:
        """The one expression that a global is bound to, or that a one-line function returns."""
        is_call = isinstance(node, ast.Call)
        things = self._plugin.evaluate(module, getattr(node, "func", node)).things
        if len(things) != 1 or not isinstance(things[0], Defined):
            return None
        definition = things[0].node
        value = None if is_call else assigned_value(definition)
        if is_call and isinstance(definition, ast.FunctionDef) and not definition.args.args:
            lines = [x for x in definition.body if not isinstance(x, ast.Expr | ast.ImportFrom)]
            value = lines[0].value if lines and isinstance(lines[0], ast.Return) else None
        return (things[0].module, value) if value else None
