"""``Edit``: other code in place of an expression or a few statements of the target."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from patchkit._declare.changes.base import Change
from patchkit._declare.changes.rewrite import Rewrite, as_expression, check_count, parse_snippet
from patchkit._declare.changes.tools import Installer, Prepared, Rules
from patchkit._declare.values import spell
from patchkit._errors import DeclarationError


@dataclass(frozen=True)
class Edit(Change):
    """Put ``new`` in place of ``old``, which the target's body must hold ``count`` times.

    ``names`` binds objects or ``Ref``s for ``new`` alone. An empty ``new`` removes statements.
    """

    old: str
    new: str
    names: Mapping[str, object] | None = None
    count: int = 1

    edits_body = True

    def __post_init__(self) -> None:
        check_count(self.count, "Edit: count")
        names = {} if self.names is None else self.names
        if not isinstance(names, Mapping) or not all(
            isinstance(name, str) and name.isidentifier() for name in names
        ):
            raise DeclarationError(f"Edit: names must map identifiers to objects, not {names!r}")
        object.__setattr__(self, "names", dict(names) or None)
        rewrite = self._rewrite()
        if not rewrite.old:
            raise DeclarationError("Edit: old holds no code (comments are not matched)")
        if list(map(ast.dump, rewrite.old)) == list(map(ast.dump, rewrite.new)) and not names:
            raise DeclarationError("Edit: new is the same code as old")
        for node in (node for top in rewrite.new for node in ast.walk(top)):
            if (name := _bound_name(node)) in names:
                raise DeclarationError(f"Edit: new assigns to {name}, which names has bound")

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.old, self.new, *(self.names or {}).values())

    def describe(self) -> str:
        names = f", names={spell(self.names)}" if self.names else ""
        count = f", count={self.count}" if self.count != 1 else ""
        return f"Edit({self.old!r}, {self.new!r}{names}{count})"

    def check(self, rules: Rules) -> None:
        rules.fit_rewrite(self._rewrite())

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        return installer.rewrite(self._rewrite())

    def _rewrite(self) -> Rewrite:
        old, new = parse_snippet(self.old, "Edit: old"), parse_snippet(self.new, "Edit: new")
        before, after = as_expression(old), as_expression(new)
        if before and after:
            return Rewrite([before], [after], self.names or {}, self.count)
        return Rewrite(old, new or [ast.Pass()], self.names or {}, self.count)


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)
