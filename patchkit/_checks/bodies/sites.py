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
    """The places in a function that hold a rewrite's old code, by line."""
    sites: list[BodySite] = []
    gap = rewrite.gap
    head, tail = list(rewrite.old[:gap]), list(rewrite.old[gap + 1 :] if gap else ())
    for path, nodes in _candidates(function, rewrite._replace(old=head), type(head[0])):
        if _same(nodes, head):
            length = _reach(function, path, len(head), tail) if tail else len(nodes)
            site = BodySite(path, length, nodes[0].lineno)
            if length and not any(site.overlaps(other) for other in sites):
                sites.append(site)
    return sorted(sites, key=lambda site: site.line)


def _reach(function: FunctionNode, path: Path, skip: int, tail: list[ast.AST]) -> int:
    """How many statements it takes from a path to the end of the next ``tail``; 0 without one."""
    rest = follow(function, path[:-1])[path[-1] :]
    ends = range(skip + len(tail), len(rest) + 1)
    return next((end for end in ends if _same(rest[end - len(tail) : end], tail)), 0)


def nearest_code(function: FunctionNode, rewrite: Rewrite) -> str:
    """A clause that quotes what comes closest to ``old``, or nothing."""
    import difflib

    if gap := rewrite.gap:
        parts = (rewrite._replace(old=old) for old in (rewrite.old[:gap], rewrite.old[gap + 1 :]))
        lost = next((part for part in parts if not find_sites(function, part)), None)
        return nearest_code(function, lost) if lost else "its ends are not in one block, in order"
    lines = {_text(nodes): nodes[0].lineno for _, nodes in _candidates(function, rewrite)}
    close = difflib.get_close_matches(_text(rewrite.old), lines, n=1, cutoff=0.4)
    if not close:
        return ""
    quote = f"{close[0]}(...)" if rewrite.hook else close[0]
    return f"the nearest code is `{shortened(quote)}` on line {lines[close[0]]}"


def shortened(text: str) -> str:
    """The text, with its middle left out if it is too long to quote."""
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
