"""``Edit``: other code in place of an expression or a few statements of the target."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules
from patchkit._declare.changes.rewrite import (
    MATCHED,
    Rewrite,
    as_expression,
    bound_name,
    check_count,
    parse_snippet,
)
from patchkit._declare.target import Target
from patchkit._declare.values import spell
from patchkit._errors import DeclarationError

_KEPT = "__old__"


@dataclass(frozen=True)
class Edit(Change):
    """Put ``new`` in place of ``old``, which the target's body must hold ``count`` times.

    ``names`` binds objects or ``Ref``s for ``new`` alone. An empty ``new`` removes statements.
    In ``new``, ``__old__`` stands for the code that ``old`` has matched.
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
        _check_kept(rewrite)
        for node in (node for top in rewrite.new for node in ast.walk(top)):
            if (name := bound_name(node)) in names:
                raise DeclarationError(f"Edit: new assigns to {name}, which names has bound")

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.old, self.new, *(self.names or {}).values())

    @property
    def imports(self) -> tuple[Target, ...]:
        return tuple(_imports(self._rewrite().new))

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
        for node in (node for top in new for node in ast.walk(top)):
            if isinstance(node, ast.Name) and node.id == _KEPT:
                node.id = MATCHED
        before, after = as_expression(old), as_expression(new)
        if before and after:
            return Rewrite([before], [after], self.names or {}, self.count)
        return Rewrite(old, new or [ast.Pass()], self.names or {}, self.count)


def _imports(nodes: Iterable[ast.AST]) -> Iterator[Target]:
    """The symbols that the code imports outside any ``try``."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (Target(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (Target(node.module, (alias.name,)) for alias in node.names)
        elif not isinstance(node, ast.Try):
            yield from _imports(ast.iter_child_nodes(node))


def _check_kept(rewrite: Rewrite) -> None:
    nodes = [node for top in rewrite.new for node in ast.walk(top)]
    kept = [node for node in nodes if bound_name(node) == MATCHED or _is_kept(node)]
    if not all(map(_is_kept, kept)):
        raise DeclarationError(f"Edit: new assigns to {_KEPT}, which stands for the matched code")
    if rewrite.gap and not kept:
        raise DeclarationError(
            f"Edit: old has a `...`, so new must keep that code as {_KEPT}: whatever a later "
            "release adds there would be dropped unseen"
        )
    alone = [node for node in nodes if isinstance(node, ast.Expr) and _is_kept(node.value)]
    is_value = isinstance(rewrite.old[0], ast.expr | ast.Expr) and len(rewrite.old) == 1
    if len(alone) < len(kept) and not is_value:
        raise DeclarationError(f"Edit: old is statements, so {_KEPT} needs a line of its own")


def _is_kept(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == MATCHED and isinstance(node.ctx, ast.Load)
