"""What has changed between two texts of a definition: of a class, method by method."""

from __future__ import annotations

import ast
import copy
import difflib
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from patchkit._static.parsing.fingerprint import fingerprint
from patchkit._static.parsing.syntax import Function


class Difference(NamedTuple):
    member: str
    """The method; empty for the definition itself, or for the rest of a class."""

    diff: str


def differences(old: str, new: str, old_name: str, new_name: str) -> Iterator[Difference]:
    """Layout, comments and docstrings alone make none."""
    before, after = _parts(old), _parts(new)
    for member in {**after, **before} if old != new else ():
        (old_text, old_nodes), (new_text, new_nodes) = (
            parts.get(member, ("", [])) for parts in (before, after)
        )
        if old_text == new_text:
            continue
        if not (old_nodes and new_nodes) or _differ(old_nodes, new_nodes):
            lines = old_text.splitlines(), new_text.splitlines()
            diff = difflib.unified_diff(*lines, old_name, new_name, lineterm="")
            if text := "\n".join(diff):
                yield Difference(member, text)


def _differ(old: list[ast.AST], new: list[ast.AST]) -> bool:
    """The kinds of their statements usually tell, at a fraction of a fingerprint's cost."""
    return _outline(old) != _outline(new) or fingerprint(old) != fingerprint(new)


def _outline(nodes: Iterable[ast.AST]) -> list[object]:
    return [
        (type(node), _outline(getattr(node, "body", ())))
        for node in nodes
        if not isinstance(node, ast.Expr | ast.Pass)
    ]


def _parts(text: str) -> dict[str, tuple[str, list[ast.AST]]]:
    try:
        # A string that runs over several lines keeps a method's text from being dedented.
        body = ast.parse(f"if 1:\n{text}" if text[:1].isspace() else text).body
    except SyntaxError:  # a mapping's entry, with its key
        return {"": (text, [])}
    if len(body) != 1 or not isinstance(body[0], ast.ClassDef):
        return {"": (text, list(body[0].body if text[:1].isspace() else body))}  # type: ignore[attr-defined]
    cls, lines = copy.copy(body[0]), dict(enumerate(text.split("\n"), start=1))
    methods: dict[str, list[Function]] = defaultdict(list)
    for node in cls.body:
        if isinstance(node, Function):
            methods[node.name].append(node)
    parts: dict[str, tuple[str, list[ast.AST]]] = {}
    for name, nodes in methods.items():
        own = [lines.pop(number, "") for node in nodes for number in _span(node)]
        parts[name] = textwrap.dedent("\n".join(own)), [*nodes]
    cls.body = [node for node in cls.body if not isinstance(node, Function)]
    return {"": ("\n".join(filter(str.strip, lines.values())), [cls]), **parts}


def _span(node: Function) -> range:
    first = min(part.lineno for part in (node, *node.decorator_list))
    return range(first, (node.end_lineno or first) + 1)
