"""A digest of a definition that ignores comments, formatting and docstrings.

``ast.dump`` and ``ast.unparse`` change between Python releases, so the tree is spelt out here.
Any change to this spelling needs a new lock format.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal

_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_ignores", "simple"})


class _Word(str):
    """Text that goes into the digest as it is, unlike a string from the tree."""


def fingerprint(nodes: Iterable[ast.AST]) -> str:
    """The digest that a lock file records for these nodes."""
    return _digest(nodes, eager_mark=False)


def is_recorded(nodes: Sequence[ast.AST], recorded: Collection[str]) -> bool:
    """Whether a lock holds this definition, whichever patchkit and Python wrote it."""
    # patchkit 0.1.0 on Python 3.15 wrote "is_lazy 0" into every import.
    return any(_digest(nodes, eager_mark) in recorded for eager_mark in (False, True))


def _digest(nodes: Iterable[ast.AST], eager_mark: bool) -> str:
    # Use an explicit stack, because a sum of a thousand terms is a tree of that depth.
    words: list[str] = []
    stack: list[object] = [*reversed(list(nodes))]
    while stack:
        value = stack.pop()
        if isinstance(value, _Word):
            words.append(value)
        elif isinstance(value, ast.Constant):
            words.append(_literal(value.value))
        elif isinstance(value, ast.JoinedStr):
            stack.append(_pieces(value))
        elif isinstance(value, ast.AST):
            words.append(f"{type(value).__name__}(")
            stack += [_Word(")"), *reversed(list(_fields(value, eager_mark)))]
        elif isinstance(value, list):
            words.append("[")
            stack += [_Word("]"), *reversed(value)]
        else:
            words.append(ascii(value))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _fields(node: ast.AST, eager_mark: bool) -> Iterator[object]:
    for field in node._fields:
        child = getattr(node, field, None)
        if field == "format_spec" and child is not None:
            child = _pieces(child)
        elif field == "is_lazy":
            child = child or None
        elif isinstance(child, list):
            child = [item for item in child if not _is_filler(item)]
        # Newer releases add fields, which are empty in code that older ones can parse.
        if child is not None and child != [] and field not in _IGNORED_FIELDS:
            yield from (_Word(field), child)
    if eager_mark and isinstance(node, ast.Import | ast.ImportFrom):
        yield from () if getattr(node, "is_lazy", 0) else (_Word("is_lazy"), 0)


def _literal(value: object) -> str:
    # Decimal has no limit on an integer's digits; str() has one, which varies by process.
    return str(Decimal(value)) if type(value) is int else ascii(value)


def _pieces(node: ast.expr) -> list[str | ast.expr]:
    """The parts of an f-string with the text joined up, which each parser splits differently."""
    pieces: list[str | ast.expr] = []
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if not isinstance(part, ast.Constant):
            pieces.append(part)
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += str(part.value)
        elif part.value:
            pieces.append(str(part.value))
    return pieces


def _is_filler(node: object) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)
