"""The smallest edits that turn one function's body into another's."""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from patchkit._checks.bodies.definitions import replaced
from patchkit._checks.bodies.sites import BodySite, find_sites
from patchkit._declare.changes.rewrite import Rewrite, as_expression, parse_snippet
from patchkit._static.emit.layout import bound_by
from patchkit._static.parsing.syntax import Function

_IDLE = frozenset({"annotation", "returns", "type_comment", "kind", "ctx"})
_SHORT_STATEMENT = 60
_LEAST_SHARED = 0.5


class Hunk(NamedTuple):
    old: Sequence[ast.AST]
    new: Sequence[ast.AST]

    @property
    def texts(self) -> tuple[str, str]:
        return "\n".join(map(ast.unparse, self.old)), "\n".join(map(ast.unparse, self.new))

    @property
    def rewrite(self) -> Rewrite:
        """As the engine will read the texts."""
        old, new = (parse_snippet(text, "edit") for text in self.texts)
        before, after = as_expression(old), as_expression(new)
        if before and after:
            return Rewrite([before], [after], {}, 1)
        return Rewrite(old, new or [ast.Pass()], {}, 1)


def shape(node: Any, own: Collection[str] = ()) -> object:
    """Equal for code that does the same. The names in ``own`` equal no name of the other side."""
    if isinstance(node, list | tuple):
        return tuple(shape(item, own) for item in node if not isinstance(item, ast.Pass))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Name) and node.id in own:
        return "own", node.id
    fields = (value for name, value in ast.iter_fields(node) if name not in _IDLE)
    return type(node), *(shape(value, own) for value in fields)


def hunks(host: Function, plugin: Function, own: Collection[str]) -> list[Hunk]:
    """None unless the two are near copies, and the hunks are seen to turn one into the other."""
    found = _BodyDiff(host, plugin, own).block(_body(host), _body(plugin)) or []
    for function, side in ((host, 0), (plugin, 1)):
        if sum(_size(hunk[side]) for hunk in found) > _size(_body(function)) * (1 - _LEAST_SHARED):
            return []
    steps: list[tuple[BodySite, Rewrite]] = []
    for rewrite in (hunk.rewrite for hunk in found):
        sites = find_sites(host, rewrite)
        if len(sites) != 1 or any(sites[0].overlaps(site) for site, _ in steps):
            return []
        steps.append((sites[0], rewrite))
    edited = host
    for site, rewrite in sorted(steps, key=lambda step: step[0].path, reverse=True):
        edited = replaced(edited, site.path, site.length, _marked(rewrite.new, own))
    return found if shape(_body(edited)) == shape(_marked(_body(plugin), own)) else []


class _BodyDiff:
    def __init__(self, host: Function, plugin: Function, own: Collection[str]) -> None:
        self._host, self._own = host, own
        self._unshared = _variables(host) ^ _variables(plugin)

    def block(self, old: list[ast.stmt], new: list[ast.stmt]) -> list[Hunk] | None:
        """``None`` where the change cannot be pinned down inside this block."""
        matcher = SequenceMatcher(None, [*map(shape, old)], [shape(n, self._own) for n in new])
        spans = [span[1:] for span in matcher.get_opcodes() if span[0] != "equal"]
        groups = [self._span(old, new, *span) for span in spans]
        # The engine judges each edit alone, so those that share a variable must be one.
        for first in range(len(spans)):
            for last in reversed(range(first + 1, len(spans))):
                if self._are_tied([*(groups[first] or ()), *(groups[last] or ())]):
                    (a, _, c, _), (_, b, _, d) = spans[first], spans[last]
                    spans[first : last + 1] = [(a, b, c, d)]
                    groups[first : last + 1] = [self._anchored(old, new, a, b, c, d)]
                    break
        return None if None in groups else [hunk for group in groups for hunk in group or ()]

    def _span(
        self, old: list[ast.stmt], new: list[ast.stmt], a: int, b: int, c: int, d: int
    ) -> list[Hunk] | None:
        if b - a == d - c:
            parts = [self._node(*pair) for pair in zip(old[a:b], new[c:d], strict=True)]
            found = [hunk for part in parts for hunk in part or ()]
            if None not in parts and not self._are_tied(found):
                return found
        return self._anchored(old, new, a, b, c, d)

    def _anchored(
        self, old: list[ast.stmt], new: list[ast.stmt], a: int, b: int, c: int, d: int
    ) -> list[Hunk] | None:
        """The span with as little of its neighbours as makes it match once."""
        margins = [(x, y) for x in range(min(a, 2) + 1) for y in range(min(len(old) - b, 2) + 1)]
        options = [
            Hunk(old[a - x : b + y], [*old[a - x : a], *new[c:d], *old[b : b + y]])
            for x, y in margins
        ]
        options.sort(key=lambda hunk: _size(hunk.old))
        return next(([hunk] for hunk in options if self._is_unique(hunk)), None)

    def _node(self, old: ast.AST, new: ast.AST) -> list[Hunk] | None:
        if shape(old) == shape(new, self._own):
            return []
        whole = Hunk([old], [new])
        is_piece = isinstance(old, ast.stmt) or _stands_alone(old, new)
        is_short = len(ast.unparse(old)) <= _SHORT_STATEMENT and not hasattr(old, "body")
        if is_piece and is_short and isinstance(old, ast.stmt) and self._is_unique(whole):
            return [whole]
        inner = self._inside(old, new)
        if inner and not self._are_tied(inner):
            return inner
        return [whole] if is_piece and self._is_unique(whole) else None

    def _inside(self, old: ast.AST, new: ast.AST) -> list[Hunk] | None:
        if type(old) is not type(new) or isinstance(old, ast.JoinedStr):
            return None
        found = []
        for name in (name for name in old._fields if name not in _IDLE):
            before: Any = getattr(old, name, None)
            after: Any = getattr(new, name, None)
            if shape(before) == shape(after, self._own):
                continue
            before, after = (side if isinstance(side, list) else [side] for side in (before, after))
            if not all(isinstance(node, ast.AST) for node in (*before, *after)):
                return None
            if before and after and isinstance(before[0], ast.stmt):
                parts = [self.block(before, after)]
            elif len(before) == len(after):
                parts = [self._node(*pair) for pair in zip(before, after, strict=True)]
            else:
                return None
            if None in parts:
                return None
            found += [hunk for part in parts for hunk in part or ()]
        return found or None

    def _is_unique(self, hunk: Hunk) -> bool:
        return bool(hunk.old) and len(find_sites(self._host, hunk.rewrite)) == 1

    def _are_tied(self, found: list[Hunk]) -> bool:
        uses = Counter(name for hunk in found for name in set(_names([*hunk.old, *hunk.new])))
        return any(uses[name] > 1 for name in self._unshared)


def _stands_alone(old: ast.AST, new: ast.AST) -> bool:
    """A bare name or constant says too little about the place that is meant."""
    parts = ast.Starred | ast.Slice | ast.Yield | ast.YieldFrom | ast.NamedExpr
    if any(isinstance(node, parts) for side in (old, new) for node in ast.walk(side)):
        return isinstance(old, ast.Call | ast.Compare) and isinstance(new, ast.Call | ast.Compare)
    return isinstance(old, ast.expr) and not isinstance(old, ast.Name | ast.Constant)


def _body(function: Function) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function, clean=False) is not None :]


def _size(nodes: Sequence[ast.AST]) -> int:
    return sum(isinstance(n, ast.expr | ast.stmt) for top in nodes for n in ast.walk(top))


def _variables(function: Function) -> set[str]:
    return {name for line in function.body for node in ast.walk(line) for name in bound_by(node)}


def _names(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in (node for top in nodes for node in ast.walk(top)):
        yield from [node.id] if isinstance(node, ast.Name) else bound_by(node)


def _marked(nodes: Sequence[ast.AST], own: Collection[str]) -> list[ast.AST]:
    copies = copy.deepcopy(list(nodes))
    for node in (node for top in copies for node in ast.walk(top)):
        if isinstance(node, ast.Name) and node.id in own:
            node.id = f"<{node.id}>"
    return copies
