"""The ``Edit``s that may replace a near copy of one of the host's functions."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from difflib import SequenceMatcher

from patchkit._static.parsing.syntax import Function

_LEAST_SHARED = 0.5


def suggested_edits(host: Function, plugin: Function) -> list[tuple[str, str]]:
    """Pairs of old and new code; none unless the two share most of their lines."""
    old, new = (f.body[ast.get_docstring(f) is not None :] for f in (host, plugin))
    before, after = (_text(body).splitlines() for body in (old, new))
    is_near = [a.arg for a in host.args.args] == [a.arg for a in plugin.args.args]
    return (
        list(_edits(old, new))
        if is_near and SequenceMatcher(None, before, after).ratio() >= _LEAST_SHARED
        else []
    )


def _edits(old: list[ast.stmt], new: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    matcher = SequenceMatcher(None, list(map(ast.unparse, old)), list(map(ast.unparse, new)))
    for tag, a, b, c, d in matcher.get_opcodes():
        if tag == "insert":  # an Edit needs old code to match, so include a neighbour
            before, after = old[max(a - 1, 0) : a], [] if a else old[:1]
            yield _text([*before, *after]), _text([*before, *new[c:d], *after])
        elif tag != "equal" and b - a == d - c:
            for pair in zip(old[a:b], new[c:d], strict=True):
                yield from _inside(*pair)
        elif tag != "equal":
            yield _text(old[a:b]), _text(new[c:d])


def _inside(old: ast.stmt, new: ast.stmt) -> Iterator[tuple[str, str]]:
    blocks = [[getattr(node, field, None) for node in (old, new)] for field in ("body", "orelse")]
    heads = {ast.unparse(node).partition("\n")[0] for node in (old, new)}
    if (
        len(heads) == 1
        and isinstance(old, ast.If | ast.For | ast.While | ast.With)
        and all(bool(a) == bool(b) for a, b in blocks)
    ):
        for before, after in blocks:
            yield from _edits(before or [], after or [])
    else:
        yield _text([old]), _text([new])


def _text(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))
