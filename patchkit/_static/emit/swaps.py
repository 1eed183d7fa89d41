"""Tells the lines that save, swap and restore an original from the patches that last."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from patchkit._static.audit.rows import NamedRow
from patchkit._static.emit.layout import FileLayout, line_of
from patchkit._static.emit.routes import Routes
from patchkit._static.parsing.scopes import assigned_value, assignment_targets
from patchkit._static.parsing.syntax import last_name, literal_key
from patchkit._static.plugin.names import spelling


class Swaps:
    """The patch rows of one file."""

    def __init__(self, file: FileLayout, rows: Sequence[NamedRow], routes: Routes) -> None:
        self._file, self._rows, self._routes = file, rows, routes

    def restores(self, row: NamedRow) -> bool:
        site, file = row.site, self._file
        if self._is_original(row, site.value) or self._is_original(row, self._saved(site.value)):
            return True
        node = file.node_of(site)
        earlier = [r.site for r in self._same(row) if r.site.line < site.line]
        earlier = [other for other in earlier if other.unit == site.unit]
        if not earlier:
            return False
        if any(child in getattr(parent, "finalbody", ()) for parent, child in file.around(node)):
            return True
        # flag = True; run(); flag = False
        is_paired = file.parents.get(file.node_of(earlier[-1])) is file.parents.get(node)
        is_plain = earlier[-1].guards == site.guards and isinstance(site.value, ast.Constant)
        return is_paired and is_plain and bool(site.unit.name)

    def saves(self, row: NamedRow) -> bool:
        """It gives a new name to something that the file goes on to patch."""
        is_new = not any(outcome.present for outcome in row.outcomes)
        later = [other for other in self._rows if other.site.line >= row.site.line]
        return is_new and any(self._is_original(other, row.site.value) for other in later)

    def undoing(self, row: NamedRow) -> str | None:
        """The place where the plugin takes the patch back, if it does."""
        file, site = self._file, row.site
        node = file.node_of(site)
        if isinstance(node, ast.Call) and last_name(node) in ("patch", "object"):
            is_started = last_name(file.parents[node]) == "start"
            if not is_started or file.reads["stopall"]:
                return file.place(node)
        for other in self._same(row):
            is_after = other.site.unit == site.unit and other.site.line > site.line
            # An undo function that the plugin never calls leaves the patch in effect.
            is_called = other.site.unit != site.unit and self._routes.is_named(other.site.unit)
            if (is_after or (is_called and other.site.unit.name)) and self.restores(other):
                return file.place(other.site)
        later = (n for n in file.nodes if line_of(n) > site.line and _removes(n, row.target.name))
        return next((file.place(n) for n in later if file.unit(n) == site.unit), None)

    def _same(self, row: NamedRow) -> list[NamedRow]:
        return [other for other in self._rows if other.target == row.target and other is not row]

    def _saved(self, value: ast.expr | None) -> ast.expr | None:
        """What the file assigns to a variable or an attribute, apart from a placeholder."""
        if not isinstance(value, ast.Name | ast.Attribute):
            return None
        found = [
            given
            for node in self._file.nodes
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and any(ast.unparse(target) == ast.unparse(value) for target in _named(node, value))
            and (given := assigned_value(node))
            and not isinstance(given, ast.Constant)
        ]
        near = [n for n in found if self._file.unit(n) == self._file.unit(value)] or found
        return min(near, key=lambda node: abs(node.lineno - value.lineno), default=None)

    def _is_original(self, row: NamedRow, value: ast.expr | None) -> bool:
        if value is None:
            return False
        key: ast.expr | None = None
        if row.target.is_entry or row.target.is_module:
            value = self._file.value(value)
            if isinstance(value, ast.Subscript):
                key, value = value.slice, value.value
            elif isinstance(value, ast.Call) and last_name(value) == "get" and value.args:
                value, key = getattr(value.func, "value", value), value.args[0]
            if row.target.is_module:
                return literal_key(key) == row.target.module
        is_spelt = self._file.spelling(value) == spelling(row.target)
        return is_spelt and literal_key(key) == row.target.key


def _named(node: ast.Assign | ast.AnnAssign, like: ast.expr) -> list[ast.expr]:
    return [target for target in assignment_targets(node) if last_name(target) == last_name(like)]


def _removes(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Call) and last_name(node) in ("delattr", "pop"):
        return name in map(literal_key, node.args)
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Del):
        return name == (node.attr if isinstance(node, ast.Attribute) else literal_key(node.slice))
    return False
