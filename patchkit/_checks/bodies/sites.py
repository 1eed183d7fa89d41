"""Finds the places in a body that a rewrite names. Only the syntax tree counts."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchkit._checks.bodies.definitions import FunctionNode, Path, follow
from patchkit._declare.changes.rewrite import Rewrite

# Nothing runs in an annotation, and a pattern only looks like an expression.
_NOT_CODE = frozenset({"annotation", "returns", "type_params", "pattern", "ctx"})
_SPELLING = frozenset({"kind", "type_comment", "str"})
_BRANCHES = (ast.AST, list)
_LONGEST_QUOTE = 120


class BodySite(NamedTuple):
    """One expression, or ``length`` statements in a row."""

    path: Path
    length: int
    line: int

    def overlaps(self, other: BodySite) -> bool:
        return self._holds(other.path) or other._holds(self.path)

    def _holds(self, path: Path) -> bool:
        *parent, last = self.path
        if len(path) <= len(parent) or list(path[: len(parent)]) != parent:
            return False
        step = path[len(parent)]
        return step in range(last, last + self.length) if isinstance(last, int) else step == last


def find_sites(function: FunctionNode, rewrite: Rewrite) -> list[BodySite]:
    sites: list[BodySite] = []
    for path, nodes in _candidates(function, rewrite, type(rewrite.old[0])):
        if _same(nodes, list(rewrite.old)):
            site = BodySite(path, len(nodes), nodes[0].lineno)
            if not any(site.overlaps(other) for other in sites):
                sites.append(site)
    return sorted(sites, key=lambda site: site.line)


def nearest_code(function: FunctionNode, rewrite: Rewrite) -> str:
    """A clause that quotes what comes closest to ``old``, or nothing."""
    import difflib

    lines = {_text(nodes): nodes[0].lineno for _, nodes in _candidates(function, rewrite)}
    close = difflib.get_close_matches(_text(rewrite.old), lines, n=1, cutoff=0.4)
    if not close:
        return ""
    quote = f"{close[0]}(...)" if rewrite.hook else close[0]
    return f"the nearest code is `{shortened(quote)}` on line {lines[close[0]]}"


def shortened(text: str) -> str:
    half = _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]} ... {text[-half:]}"


def _text(nodes: Sequence[ast.AST]) -> str:
    return "; ".join(" ".join(ast.unparse(node).split()) for node in nodes)


def _candidates(
    function: FunctionNode, rewrite: Rewrite, kind: type = ast.AST
) -> Iterator[tuple[Path, list[Any]]]:
    """Every expression that is read, every callee, or every run of as many statements."""
    length, wants_statements = len(rewrite.old), isinstance(rewrite.old[0], ast.stmt)
    # The decorators and defaults ran when the function was defined, and the docstring never does.
    start = int(ast.get_docstring(function, clean=False) is not None)
    stack: list[tuple[Path, Any]] = [(("body",), function.body)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, list):
            indexes = range(start if len(path) == 1 else 0, len(value))
            stack += [((*path, index), value[index]) for index in reversed(indexes)]
            if wants_statements and value and isinstance(value[0], ast.stmt):
                for index in indexes[: max(len(indexes) - length + 1, 0)]:
                    yield (*path, index), value[index : index + length]
        elif isinstance(value, ast.expr) and wants_statements:
            continue
        elif isinstance(value, ast.AST):
            for field in reversed(value._fields):
                child = getattr(value, field, None)
                if child and field not in _NOT_CODE and isinstance(child, _BRANCHES):
                    stack.append(((*path, field), child))
            is_wanted = isinstance(value, kind) and (path[-1] == "func" or not rewrite.hook)
            if is_wanted and isinstance(value, ast.expr) and _stands_alone(function, path, value):
                yield path, [value]


def _stands_alone(function: FunctionNode, path: Path, node: ast.expr) -> bool:
    """False for the target of an assignment, and for the text between an f-string's fields."""
    if path[-1] == "format_spec" or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return False
    if path[-2] != "values":
        return True
    return isinstance(follow(function, path[:-2]), ast.BoolOp | ast.Dict)


def _same(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if isinstance(left, list):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, ast.AST):
        fields = (field for field in left._fields if field not in _SPELLING)
        return all(_same(getattr(left, f, None), getattr(right, f, None)) for f in fields)
    return bool(left == right)
