"""On which versions of the host a plugin's test is sure to hold, and on which sure to fail."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from patchkit._declare import Host, Target
from patchkit._static.emit.layout import FileLayout, line_of
from patchkit._static.emit.timeline import Timeline
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import last_name, literal_key
from patchkit._static.plugin.conditions import Conditions
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.resolver import Resolver

KnownArguments = frozenset[tuple[str, bool]]
"""The parameters for which a call gives a constant, and whether that is true."""


class Truth(NamedTuple):
    yes: int = 0
    no: int = 0

    def given(self, outcome: bool) -> Truth:
        return self if outcome else Truth(self.no, self.yes)


class Answers:
    def __init__(
        self, plugin: Resolver, hosts: Mapping[Release, SourceFacts], timeline: Timeline
    ) -> None:
        self._hosts = [(timeline.around(release), facts) for release, facts in hosts.items()]
        self._timeline, self._true = timeline, Truth(timeline.always)
        host = next(iter(hosts)).host
        self._conditions = {v: Conditions(plugin, Host(host, str(v))) for v in timeline.samples}

    def test(self, file: FileLayout, test: ast.expr, known: KnownArguments = frozenset()) -> Truth:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self.test(file, test.operand, known).given(False)
        if isinstance(test, ast.BoolOp):
            is_and = isinstance(test.op, ast.And)
            parts = [self.test(file, value, known).given(is_and) for value in test.values]
            return self.every(parts).given(is_and)
        if isinstance(test, ast.Name) and test.id in dict(known):
            return self._true.given(dict(known)[test.id])
        value = file.value(test)
        if value is not test and isinstance(value, ast.Call | ast.Compare):
            return self.test(file, value)
        for attempt in (self._flag, self._presence, self._version):
            if any(truth := attempt(file, test)):
                break
        return truth

    def every(self, parts: list[Truth]) -> Truth:
        yes = reduce(and_, (part.yes for part in parts), self._timeline.always)
        return Truth(yes, reduce(or_, (part.no for part in parts), 0))

    def exists(self, dotted: str | None) -> Truth:
        package, *path = (dotted or "").split(".")
        yes = no = 0
        for versions, facts in self._hosts if package else ():
            found = facts.exists(Target(package, tuple(path)))
            # A package may bind a submodule's name to something else.
            found = found or facts.resolver.module(dotted or "") is not None or found
            yes, no = yes | versions * (found is True), no | versions * (found is False)
        return Truth(yes & ~no, no & ~yes)

    def _version(self, file: FileLayout, test: ast.expr) -> Truth:
        if isinstance(test, ast.Name) and (test.id in file.rebound or not file.is_global(test)):
            return Truth()
        if self._conditions[self._timeline.samples[-1]].decide(file.module, test) is None:
            # It may still be decided in part, as `version < 2 and is_310p()` in a helper is.
            first = self._conditions[self._timeline.samples[0]]
            if first.decide(file.module, test) is None:
                return Truth()
        found = {v: each.decide(file.module, test) for v, each in self._conditions.items()}
        where = self._timeline.where
        return Truth(where(lambda v: found[v]), where(lambda v: found[v] is False))

    def _flag(self, file: FileLayout, test: ast.expr) -> Truth:
        """A constant that an `if` chooses, or one that makes a function run only once."""
        binders = file.bindings(test) if isinstance(test, ast.Name) else []
        statements = sorted((file.parents[node] for node in binders), key=line_of)
        values = [getattr(assigned_value(node), "value", None) for node in statements]
        if len(values) != 2 or {type(value) for value in values} != {bool} or len({*values}) == 1:
            return Truth()
        first, second = statements
        choice = file.parents[first]
        if isinstance(choice, ast.If) and first in choice.body and second in choice.orelse:
            is_after = line_of(test) > line_of(second)
            return self.test(file, choice.test).given(bool(values[0])) if is_after else Truth()
        is_latch = file.functions(second) == file.functions(test) != [] and choice is file.nodes[0]
        is_latch &= line_of(second) > line_of(test)
        return self._true.given(bool(values[0])) if is_latch else Truth()

    def _presence(self, file: FileLayout, test: ast.expr) -> Truth:
        """A test for a name of the host, or for the plugin's mark on what it has patched."""
        if isinstance(test, ast.Compare) and _is_none(test.comparators[0]) and len(test.ops) == 1:
            is_set = isinstance(test.ops[0], ast.IsNot | ast.NotEq)
            return self._is_set(file, test.left).given(is_set)
        if not (isinstance(test, ast.Call) and len(test.args) > 1):
            return Truth()
        is_getattr = last_name(test) == "getattr" and _is_false(test.args[-1])
        if not (is_getattr or last_name(test) == "hasattr"):
            return Truth()
        owner, name = file.spelling(test.args[0]), str(literal_key(test.args[1]))
        truth = self.exists(owner and f"{owner}.{name}") if literal_key(test.args[1]) else Truth()
        if not any(truth) and name.startswith("_") and _is_set_later(file, name, test):
            return self._true.given(False)
        return Truth(no=truth.no) if is_getattr else truth

    def _is_set(self, file: FileLayout, node: ast.expr) -> Truth:
        value = file.value(node)
        if isinstance(value, ast.Call) and last_name(value) == "getattr":
            return self._is_defined(file.spelling(value)) if _is_none(value.args[-1]) else Truth()
        binders = file.bindings(node) if isinstance(node, ast.Name) else []
        if len(binders) != 2:
            return Truth()
        # try: from host import name; except ImportError: name = None
        attempt, fallback = sorted(binders, key=line_of)
        holder = file.parents[attempt]
        if not (isinstance(holder, ast.Try) and _is_none(assigned_value(file.parents[fallback]))):
            return Truth()
        is_fallback = any(parent in holder.handlers for parent, _ in file.around(fallback))
        return self.succeeds(file, holder.body) if is_fallback else Truth()

    def _is_defined(self, dotted: str | None) -> Truth:
        """As ``exists``, but a variable that exists may well hold ``None``."""
        package, *path = (dotted or "").split(".")
        for _, facts in self._hosts if package else ():
            things = facts.find(Target(package, tuple(path))).things
            if any(assigned_value(getattr(thing, "node", None)) for thing in things):
                return Truth(no=self.exists(dotted).no)
        return self.exists(dotted)

    def succeeds(self, file: FileLayout, statements: list[ast.stmt]) -> Truth:
        """Whether they run to their end. Only imports from the host and plain bindings tell."""
        parts = []
        for node in statements:
            if isinstance(node, ast.Import):
                parts += [self.exists(alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parts += map(self.exists, file.imports(node).values())
            elif isinstance(value := assigned_value(node), ast.Attribute):
                parts.append(self.exists(file.spelling(value)))
            elif not isinstance(value or node, ast.Name | ast.Constant | ast.FunctionDef):
                parts.append(Truth())
        return self.every(parts)


def _is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_false(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and not node.value


def _is_set_later(file: FileLayout, name: str, test: ast.expr) -> bool:
    def sets(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and last_name(node) == "setattr" and len(node.args) == 3:
            return literal_key(node.args[1]) == name
        is_named = isinstance(node, ast.Attribute) and node.attr == name
        return is_named and isinstance(getattr(node, "ctx", None), ast.Store)

    scope = [*file.functions(test), file.module.node][0]
    return any(sets(node) and line_of(node) > test.lineno for node in ast.walk(scope))
