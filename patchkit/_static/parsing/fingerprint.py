"""A digest of a definition that ignores comments, formatting and docstrings.

``ast.dump`` and ``ast.unparse`` change between Python releases, so the tree is spelt out here.
Any change to this spelling needs a new lock format.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterable

_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_ignores", "simple"})


def fingerprint(nodes: Iterable[ast.AST]) -> str:
    words: list[str] = []
    for node in nodes:
        _spell(node, words)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _spell(value: object, words: list[str]) -> None:
    if isinstance(value, ast.Constant):
        words.append(ascii(value.value))
    elif isinstance(value, ast.JoinedStr):
        _spell(_pieces(value), words)
    elif isinstance(value, ast.AST):
        words.append(f"{type(value).__name__}(")
        for field in value._fields:
            child = getattr(value, field, None)
            if field == "format_spec" and child is not None:
                child = _pieces(child)
            elif isinstance(child, list):
                child = [item for item in child if not _is_filler(item)]
            # Newer releases add fields, which are empty in code that older ones can parse.
            if child is not None and child != [] and field not in _IGNORED_FIELDS:
                words.append(field)
                _spell(child, words)
        words.append(")")
    elif isinstance(value, list):
        words.append("[")
        for item in value:
            _spell(item, words)
        words.append("]")
    else:
        words.append(ascii(value))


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
