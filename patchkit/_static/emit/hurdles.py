"""What must hold for one place in a file to run, once its function or module does."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from patchkit._checks.bodies.sites import shortened
from patchkit._static.emit.answers import Answers, KnownArguments, Truth
from patchkit._static.emit.layout import FileLayout
from patchkit._static.parsing.syntax import Function, last_name

_LOOPS = ast.For | ast.AsyncFor | ast.While
_LEAVES = ast.Return | ast.Continue | ast.Break


class Proviso(NamedTuple):
    """A condition that a declaration cannot state."""

    subject: str
    place: str
    outcome: bool | None = None

    def __str__(self) -> str:
        state = {True: " is true", False: " is false", None: ""}[self.outcome]
        return f"{self.subject}{state} ({self.place})"


class Hurdle(NamedTuple):
    truth: Truth
    proviso: Proviso
    """What is left to say on the versions for which ``truth`` has no answer."""


class Hurdles:
    def __init__(self, answers: Answers, file: FileLayout, known: KnownArguments) -> None:
        self._answers, self._file, self._known = answers, file, known

    def before(self, node: ast.AST) -> Iterator[Hurdle]:
        functions = self._file.functions(node)
        for inner in functions[:-1]:
            yield self._unknown(f"{getattr(inner, 'name', 'a lambda')} is called", inner)
        for parent, child in self._file.around(node):
            yield from self._entering(parent, child)
            for block in (getattr(parent, f, None) for f in ("body", "orelse", "finalbody")):
                if isinstance(block, list) and child in block:
                    for earlier in block[: block.index(child)]:
                        yield from self._passing(earlier)
            if functions and parent is functions[-1]:
                if isinstance(parent, ast.Lambda):
                    yield self._unknown("a lambda is called", parent)
                return

    def branch(self, test: ast.expr, outcome: bool) -> Hurdle:
        truth = self._answers.test(self._file, test, self._known).given(outcome)
        subject = f"`{shortened(ast.unparse(test))}`"
        return Hurdle(truth, Proviso(subject, self._file.place(test), outcome))

    def _entering(self, parent: ast.AST, child: ast.AST) -> Iterator[Hurdle]:
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            body = parent.body if isinstance(parent.body, list) else [parent.body]
            yield self.branch(parent.test, child in body)
        elif isinstance(parent, ast.BoolOp):
            for test in parent.values[: parent.values.index(child)]:  # type: ignore[arg-type]
                yield self.branch(test, isinstance(parent.op, ast.And))
        elif isinstance(parent, ast.match_case):
            yield self._unknown(f"`case {ast.unparse(parent.pattern)}` matches", parent.pattern)
        elif isinstance(parent, _LOOPS) or hasattr(parent, "generators"):
            items = getattr(parent, "iter", None)
            if child is not items and not getattr(items, "elts", None):
                yield self._unknown("a loop gets there", parent)
        elif isinstance(parent, ast.Try) and child not in parent.finalbody:
            if child not in parent.body:
                yield self._attempt(parent, parent.body, child in parent.orelse)
            elif any(not isinstance(each.body[-1], ast.Raise) for each in parent.handlers):
                yield self._reaching(parent, child)
        elif isinstance(parent, ast.With) and child in parent.body:
            managers = [last_name(item.context_expr) for item in parent.items]
            if "suppress" in managers:
                yield self._reaching(parent, child)

    def _passing(self, statement: ast.stmt) -> Iterator[Hurdle]:
        """An earlier statement may leave the block."""
        if isinstance(statement, ast.If):
            for body, outcome in ((statement.body, False), (statement.orelse, True)):
                if body and isinstance(body[-1], ast.Raise):
                    yield self._assertion(statement.test, outcome)
                elif body and isinstance(body[-1], _LEAVES):
                    yield self.branch(statement.test, outcome)
                else:
                    avoided = self.branch(statement.test, outcome).truth
                    for truth, proviso in (h for line in body for h in self._passing(line)):
                        either = Truth(truth.yes | avoided.yes, truth.no & avoided.no)
                        yield Hurdle(either, proviso)
        elif isinstance(statement, ast.Assert):
            yield self._assertion(statement.test, True)
        elif isinstance(statement, ast.Try):
            if any(map(_leaves, statement.handlers)):
                yield self._attempt(statement, statement.body, True)
            if any(map(_leaves, [*statement.body, *statement.orelse, *statement.finalbody])):
                yield self._unknown("an earlier `try` does not return", statement)
        elif _leaves(statement):
            yield self._unknown("an earlier `return` is not reached", statement)

    def _assertion(self, test: ast.expr, outcome: bool) -> Hurdle:
        """Where it fails the plugin does not work at all, so an open question counts as passed."""
        truth, proviso = self.branch(test, outcome)
        return Hurdle(Truth(~truth.no, truth.no), proviso)

    def _reaching(self, block: ast.Try | ast.With, child: ast.AST) -> Hurdle:
        end = block.body.index(child)  # type: ignore[arg-type]
        # An import or a call may give up half-way, before it has made its patches.
        end += isinstance(child, ast.Import | ast.ImportFrom | ast.Expr)
        return self._attempt(block, block.body[:end], True)

    def _attempt(self, block: ast.stmt, body: list[ast.stmt], outcome: bool) -> Hurdle:
        truth = self._answers.succeeds(self._file, body).given(outcome)
        quote = shortened("; ".join(" ".join(ast.unparse(line).split()) for line in body))
        subject = f"`{quote}` {'succeeds' if outcome else 'fails'}"
        return Hurdle(truth, Proviso(subject, self._file.place(block)))

    def _unknown(self, subject: str, node: ast.AST) -> Hurdle:
        return Hurdle(Truth(), Proviso(subject, self._file.place(node)))


def _leaves(node: ast.AST) -> bool:
    if isinstance(node, Function | ast.ClassDef | ast.expr):
        return False
    return isinstance(node, ast.Return) or any(map(_leaves, ast.iter_child_nodes(node)))
