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
from patchkit._static.parsing.syntax import Function, dotted, last_name

_MARKERS = frozenset({"abstractmethod", "final", "override"})


class Difference(NamedTuple):
    """The diff of one part of a definition."""

    member: str
    """The method; empty for the definition itself, or for the rest of a class."""

    diff: str


def differences(
    old: str, new: str, old_name: str, new_name: str, behaviour_only: bool = False
) -> Iterator[Difference]:
    """A unified diff for each part that differs by more than layout, comments and docstrings.

    With ``behaviour_only``, neither do annotations, logging and the wording of errors count.
    """
    before, after = _parts(old), _parts(new)
    for member in {**after, **before} if old != new else ():
        (old_text, old_nodes), (new_text, new_nodes) = (
            parts.get(member, ("", [])) for parts in (before, after)
        )
        if old_text == new_text:
            continue
        if behaviour_only:
            old_nodes, new_nodes = (
                [_Behaviour().visit(n) for n in each] for each in (old_nodes, new_nodes)
            )
        if not (old_nodes and new_nodes) or _differ(old_nodes, new_nodes):
            lines = old_text.splitlines(), new_text.splitlines()
            diff = difflib.unified_diff(*lines, old_name, new_name, lineterm="")
            if text := "\n".join(diff):
                yield Difference(member, text)


class _Behaviour(ast.NodeTransformer):
    """Strips from a tree what cannot alter a result."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        node.returns = None
        node.decorator_list = [d for d in node.decorator_list if last_name(d) not in _MARKERS]
        self.generic_visit(node)
        code = [
            line
            for line in node.body
            if not isinstance(getattr(line, "value", None), ast.Constant)
            or isinstance(line, ast.Return | ast.Assign)
        ]
        is_abstract = (
            len(code) == 1
            and last_name(getattr(code[0], "exc", code[0]) or code[0]) == "NotImplementedError"
        )
        if is_abstract or all(isinstance(line, ast.Pass) for line in code):
            node.body, node.args = [], ast.arguments([], [], None, [], [], None, [])
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Assign([node.target], self.visit(node.value)) if node.value else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        callee = dotted(getattr(node.value, "func", node))
        return ast.Pass() if callee[:1] == ["logger"] or callee == ["warnings", "warn"] else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(node.test)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(getattr(node.exc, "func", node.exc))


def _differ(old: list[ast.AST], new: list[ast.AST]) -> bool:
    """Whether two trees differ. Their outlines are compared first, which is much cheaper."""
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
