"""The local variables of a function, and what each is given. None of it depends on a release."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import (
    Imported,
    assigned_value,
    assignment_targets,
    imported_names,
)
from patchkit._static.parsing.syntax import Function, last_name

Step = int | Literal["item"]
"""From a value to one of its parts: an index of a tuple, or whatever iterating over it gives."""


class Given(NamedTuple):
    """One binding of a name. With neither an annotation nor a value, it may be anything."""

    end: tuple[int, int]
    """The position from which the binding holds."""

    value: ast.expr | ast.stmt | ast.arg | Imported | None = None
    steps: tuple[Step, ...] = ()
    annotation: ast.expr | None = None
    is_settled: bool = False
    """It stands outside every branch and loop, so it ends the bindings before it."""


class Frame:
    """A function, lambda, comprehension or class body, inside the frames around it."""

    def __init__(self, node: ast.AST, outer: Frame | None, path: str) -> None:
        self.node, self.outer, self._path = node, outer, path

    @property
    def method_of(self) -> ast.ClassDef | None:
        around = self.outer.node if self.outer and isinstance(self.node, Function) else None
        return around if isinstance(around, ast.ClassDef) else None

    def chain(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.outer

    @cached_property
    def bindings(self) -> dict[str, list[Given]]:
        """By name, and by ``name.attribute`` for what is assigned to an attribute."""
        found = defaultdict(list)
        for name, given in self._bindings():
            found[name].append(given)
        return dict(found)

    @cached_property
    def narrowings(self) -> dict[str, list[ast.expr]]:
        """The classes that ``isinstance`` tests an expression for, by its text."""
        found: dict[str, list[ast.expr]] = defaultdict(list)
        for statement, _ in statements(getattr(self.node, "body", None)):
            test = getattr(statement, "test", None) or getattr(statement, "value", None)
            for call in _class_tests(test):
                found[ast.unparse(call.args[0])] += getattr(call.args[1], "elts", call.args[1:])
        return dict(found)

    def _bindings(self) -> Iterator[tuple[str, Given]]:
        node, start = self.node, (0, 0)
        for generator in getattr(node, "generators", ()):
            yield from _spread(generator.target, Given(start, generator.iter, ("item",)))
        if isinstance(node, Function | ast.Lambda):
            for argument in ast.iter_child_nodes(node.args):
                if isinstance(argument, ast.arg):
                    is_plain = argument not in (node.args.vararg, node.args.kwarg)
                    given = Given(start, argument, (), argument.annotation)
                    yield argument.arg, given if is_plain else Given(start)
        if isinstance(node, Function):
            for statement, is_settled in statements(node.body):
                for name, given in self._bound_by(statement):
                    yield name, given._replace(is_settled=is_settled and given.is_settled)

    def _bound_by(self, statement: ast.AST) -> Iterator[tuple[str, Given]]:
        if not isinstance(statement, ast.stmt | ast.ExceptHandler):
            return
        start = statement.lineno, statement.col_offset
        end = statement.end_lineno or 0, statement.end_col_offset or 0
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            annotation = getattr(statement, "annotation", None)
            for target in assignment_targets(statement):
                yield from _spread(target, Given(end, statement.value, (), annotation, True))
        elif isinstance(statement, ast.For | ast.AsyncFor):
            after = statement.iter.end_lineno or 0, statement.iter.end_col_offset or 0
            yield from _spread(statement.target, Given(after, statement.iter, ("item",)))
        elif isinstance(statement, ast.With | ast.AsyncWith):
            for target in filter(None, (item.optional_vars for item in statement.items)):
                yield from _spread(target, Given(start))
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for name, origin in imported_names(statement, self._path):
                yield name, Given(start, origin, is_settled=True)
        elif isinstance(statement, Function | ast.ClassDef):
            yield statement.name, Given(start, statement, is_settled=True)
        elif isinstance(statement, ast.ExceptHandler) and statement.name:
            yield statement.name, Given(start)
        if isinstance(statement, ast.If | ast.While):
            for node in _operands(statement.test):
                if isinstance(node, ast.NamedExpr):
                    after = node.end_lineno or 0, node.end_col_offset or 0
                    yield node.target.id, Given(after, node.value)


def _operands(test: ast.AST) -> Iterator[ast.AST]:
    yield test
    if isinstance(test, ast.BoolOp | ast.UnaryOp | ast.Compare):
        for part in ast.iter_child_nodes(test):
            yield from _operands(part)


def _class_tests(test: ast.AST | None) -> Iterator[ast.Call]:
    if isinstance(test, ast.BoolOp | ast.UnaryOp | ast.IfExp):
        for part in ast.iter_child_nodes(test):
            yield from _class_tests(part)
    elif isinstance(test, ast.Call) and len(test.args) == 2:
        yield from [test] if last_name(test) in ("isinstance", "issubclass") else []


def statements(body: object, is_outermost: bool = True) -> Iterator[tuple[ast.AST, bool]]:
    """Each statement of one scope at any depth, with whether it is at the scope's top level."""
    for statement in body if isinstance(body, Sequence) else ():
        yield statement, is_outermost
        if not isinstance(statement, _NO_BLOCKS):
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from statements(getattr(statement, field, None), is_outermost=False)


_NO_BLOCKS = (ast.Assign, ast.Expr, ast.Return, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _spread(target: ast.expr, given: Given) -> Iterator[tuple[str, Given]]:
    if isinstance(target, ast.Name):
        yield target.id, given
    elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
        yield f"{target.value.id}.{target.attr}", given
    elif isinstance(target, ast.Starred):
        yield from _spread(target.value, Given(given.end))
    elif isinstance(target, ast.Tuple | ast.List):
        has_star = any(isinstance(element, ast.Starred) for element in target.elts)
        for index, element in enumerate(target.elts):
            part = Given(given.end) if has_star else given._replace(steps=(*given.steps, index))
            yield from _spread(element, part)


def in_force(bindings: list[Given], position: tuple[int, int]) -> list[Given]:
    """The bindings that may hold at a position. An annotation outlasts later assignments."""
    earlier = [given for given in bindings if given.end <= position] or bindings
    start = max((index for index, given in enumerate(earlier) if given.is_settled), default=0)
    return [*(given for given in earlier[:start] if given.annotation), *earlier[start:]]


def call_behind(module: Module, frame: Frame | None, node: ast.expr) -> ast.Call | None:
    """The call whose result an expression is: itself, or what a variable was last set to."""
    value: object = node
    if isinstance(node, ast.Name) and frame and (bindings := frame.bindings.get(node.id)):
        first, *others = in_force(bindings, (node.lineno, node.col_offset))
        value = None if others or first.steps else first.value
    elif isinstance(node, ast.Name) and not frame and (binding := module.scope.names.get(node.id)):
        value = assigned_value(binding.origins[0]) if len(binding.origins) == 1 else None
        value = value if value and value.lineno < node.lineno else None
    value = value.value if isinstance(value, ast.Await) else value
    return value if isinstance(value, ast.Call) else None
