"""Which names the body of a module or a class leaves bound, and to what."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from patchkit._static.parsing.syntax import Function, absolute_module, dotted, last_name


class Imported(NamedTuple):
    """What an import binds a name to."""

    module: str
    name: str | None = None


Origin = ast.stmt | Imported


class Binding(NamedTuple):
    """The statements that may have bound a name last."""

    origins: tuple[Origin, ...]
    """More than one where branches bind the name differently."""

    certain: bool = True


Names = dict[str, Binding]
Decide = Callable[[ast.expr], bool | None]
"""The outcome of a test, where it is known."""


class Scope:
    """The names that the body of a module or a class leaves bound."""

    def __init__(self, body: list[ast.stmt], path: str, decide: Decide | None = None) -> None:
        self._path, self._decide = path, decide
        self.annotated: dict[str, ast.stmt] = {}
        """Names that are annotated but given no value."""

        self.for_type_checkers: Names = {}
        self.stars: list[str] = []
        self.late_members: dict[tuple[str, str], ast.stmt] = {}
        """Statements such as ``Owner.name = value``."""

        self.names: Names = {}
        self._run(body, self.names)

    def _run(self, body: list[ast.stmt], names: Names) -> bool:
        """Apply statements to ``names``, and say whether control can reach their end."""
        for statement in body:
            if isinstance(statement, ast.Raise):
                return False
            if isinstance(statement, ast.If):
                self._if(statement, names)
            elif isinstance(statement, ast.Try):
                self._try(statement, names)
            elif isinstance(statement, ast.With):
                self._with(statement, names)
            elif isinstance(statement, ast.For | ast.While):
                self._branches(names, [statement.body + statement.orelse, []])
                for name in _assigned(getattr(statement, "target", None)):
                    names[name] = Binding((statement,), certain=False)
            elif isinstance(statement, ast.Match):
                self._branches(names, [*(case.body for case in statement.cases), []])
            else:
                self._simple(statement, names)
        return True

    def _if(self, statement: ast.If, names: Names) -> None:
        test, body, orelse = statement.test, statement.body, statement.orelse
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, body, orelse = test.operand, orelse, body
        if last_name(test) == "TYPE_CHECKING":
            self._run(body, self.for_type_checkers)
            self.for_type_checkers |= {
                line.target.id: Binding((line,))
                for line in body
                if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)
            }
            self._run(orelse, names)
        elif isinstance(test, ast.Compare) and ast.unparse(test) == "__name__ == '__main__'":
            self._run(orelse, names)
        elif self._decide and (outcome := self._decide(test)) is not None:
            self._run(body if outcome else orelse, names)
        else:
            self._branches(names, [body, orelse])

    def _try(self, statement: ast.Try, names: Names) -> None:
        handlers = [handler.body for handler in statement.handlers]
        self._branches(names, [statement.body + statement.orelse, *handlers])
        self._run(statement.finalbody, names)

    def _with(self, statement: ast.With, names: Names) -> None:
        for item in statement.items:
            names.update(dict.fromkeys(_assigned(item.optional_vars), Binding((statement,))))
        may_stop = any(last_name(item.context_expr) == "suppress" for item in statement.items)
        self._branches(names, [statement.body, []] if may_stop else [statement.body])

    def _branches(self, names: Names, bodies: list[list[ast.stmt]]) -> None:
        ends = [end for body in bodies if self._run(body, end := dict(names))]
        if not ends:
            return
        names.clear()
        for name in {name: None for end in ends for name in end}:
            found = [end[name] for end in ends if name in end]
            origins = dict.fromkeys(origin for binding in found for origin in binding.origins)
            certain = len(found) == len(ends) and all(binding.certain for binding in found)
            names[name] = Binding(tuple(origins), certain)

    def _simple(self, statement: ast.stmt, names: Names) -> None:
        if isinstance(statement, Function | ast.ClassDef):
            # "@name.setter" adds to a property instead of replacing it.
            extends = any(dotted(d)[:-1] == [statement.name] for d in statement.decorator_list)
            earlier = names[statement.name].origins if extends and statement.name in names else ()
            names[statement.name] = Binding((*earlier, statement))
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for name, origin in imported_names(statement, self._path):
                if name == "*":
                    self.stars.append(origin.module)
                else:
                    names[name] = Binding((origin,))
        elif isinstance(statement, ast.AnnAssign) and statement.value is None:
            self.annotated.update(dict.fromkeys(_assigned(statement.target), statement))
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in assignment_targets(statement):
                names.update(dict.fromkeys(_assigned(target), Binding((statement,))))
                if len(parts := dotted(target)) == 2:
                    self.late_members[parts[0], parts[1]] = statement
        elif isinstance(statement, ast.Delete):
            for name in (name for target in statement.targets for name in _assigned(target)):
                names.pop(name, None)
        elif type(statement).__name__ == "TypeAlias":
            names[statement.name.id] = Binding((statement,))  # type: ignore[attr-defined]


def imported_names(
    statement: ast.Import | ast.ImportFrom, path: str
) -> Iterator[tuple[str, Imported]]:
    """The names that an import in the file at ``path`` binds."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            yield alias.asname or alias.name, Imported(absolute_module(statement, path), alias.name)
        elif alias.asname:
            yield alias.asname, Imported(alias.name)
        else:
            package = alias.name.partition(".")[0]
            yield package, Imported(package)


def assignment_targets(statement: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    """The left-hand sides of an assignment."""
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def assigned_value(statement: object) -> ast.expr | None:
    """The right-hand side of an assignment that unpacks nothing."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        unpacks = any(isinstance(t, ast.Tuple | ast.List) for t in assignment_targets(statement))
        return None if unpacks else statement.value
    return None


def _assigned(target: ast.expr | None) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Starred):
        yield from _assigned(target.value)
    elif isinstance(target, ast.Tuple | ast.List):
        for element in target.elts:
            yield from _assigned(element)
