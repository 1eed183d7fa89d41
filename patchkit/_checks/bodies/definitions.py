"""Compiles one function of a file to the code that compiling the whole file would give it."""

from __future__ import annotations

import ast
import copy
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from patchkit._checks.bytecode import nested

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

Path = tuple[str | int, ...]
"""The fields and indexes that lead from one node to another."""


def first_line(node: FunctionNode) -> int:
    """What Python calls ``co_firstlineno``."""
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def is_kernel(node: FunctionNode) -> bool:
    """Whether it is a Triton kernel, whose source is compiled for a device."""
    return any(ast.unparse(getattr(d, "func", d)) == "triton.jit" for d in node.decorator_list)


def compile_quietly(source: str | ast.Module, filename: str, flags: int = 0) -> Any:
    """Compile source or a tree, without repeating the host's warnings."""
    with warnings.catch_warnings():
        # The host's warnings were given when it was first compiled.
        warnings.simplefilter("ignore")
        return compile(source, filename, "exec", flags, dont_inherit=True)


@dataclass(frozen=True, eq=False)
class Definition:
    """A function, inside as much of its module as bears on how it compiles. Nothing changes it."""

    filename: str
    module: ast.Module
    path: Path
    node: FunctionNode

    @cached_property
    def code(self) -> CodeType:
        return self.compile(self.node)

    def compile(self, node: FunctionNode) -> CodeType:
        """The code of ``node`` in this function's place. It may raise ``SyntaxError``."""
        module = compile_quietly(replaced(self.module, self.path, 1, [node]), self.filename)
        wanted = node.name, first_line(node)
        return next(c for c in nested(module) if (c.co_name, c.co_firstlineno) == wanted)


class _Span(NamedTuple):
    first: int
    last: int
    is_indented: bool
    classes: tuple[ast.ClassDef, ...]
    """The classes around it, outermost first and without their bodies."""


class Outline:
    """Where a file's outermost functions lie. It is small enough to keep; the tree is not."""

    def __init__(self, filename: str, text: str, tree: ast.Module) -> None:
        self._filename, self._text = filename, text
        self._imports: list[ast.Import | ast.ImportFrom] = []
        self._spans: list[_Span] = []
        self._scan(tree.body, ())

    def definition(self, name: str, line: int) -> Definition | None:
        """The function of this name that starts on this line, at any depth."""
        span = next((span for span in self._spans if span.first <= line <= span.last), None)
        if span is None:
            return None
        text = "\n".join(self._text.split("\n", span.last)[span.first - 1 : span.last])
        opener = "if 1:\n" if span.is_indented else ""
        before = "\n" * (span.first - 1 - span.is_indented) + opener
        body = compile_quietly(before + text, self._filename, ast.PyCF_ONLY_AST).body
        body = body[0].body if span.is_indented else body
        for cls in reversed(span.classes):
            body = [replaced(cls, ("body",), 1, [body])]
        # A call on an imported name compiles to other instructions than one on any other global.
        imports = [node for node in self._imports if _bears_on(node, text)]
        module = ast.Module([*imports, *body], [])
        found = _find(module, (), name, line)
        return Definition(self._filename, module, *found) if found else None

    def _scan(self, nodes: Iterable[ast.AST], classes: tuple[ast.ClassDef, ...]) -> None:
        for node in nodes:
            if isinstance(node, FunctionNode):
                last = node.end_lineno or node.lineno
                self._spans.append(_Span(first_line(node), last, node.col_offset > 0, classes))
            elif isinstance(node, ast.ClassDef):
                self._scan(node.body, (*classes, replaced(node, ("body",), 1, [[]])))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._imports += [] if classes else [node]
            elif not isinstance(node, ast.expr):
                self._scan(ast.iter_child_nodes(node), classes)


def _bears_on(node: ast.Import | ast.ImportFrom, text: str) -> bool:
    if getattr(node, "module", None) == "__future__":
        return True
    return any((alias.asname or alias.name.partition(".")[0]) in text for alias in node.names)


def _find(node: ast.AST, path: Path, name: str, line: int) -> tuple[Path, FunctionNode] | None:
    if isinstance(node, FunctionNode) and (node.name, first_line(node)) == (name, line):
        return path, node
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for index, child in enumerate(getattr(node, field, ())):
            if found := _find(child, (*path, field, index), name, line):
                return found
    return None


def follow(node: Any, path: Path) -> Any:
    """The node at the end of a path."""
    for step in path:
        node = node[step] if isinstance(step, int) else getattr(node, step)
    return node


def replaced(node: Any, path: Path, length: int, new: Sequence[object]) -> Any:
    """A tree with ``new`` in place of ``length`` nodes at a path. It shares all the others."""
    step, rest = path[0], path[1:]
    if rest:
        length, new = 1, [replaced(follow(node, (step,)), rest, length, new)]
    if isinstance(step, int):
        return [*node[:step], *new, *node[step + length :]]
    node = copy.copy(node)
    setattr(node, step, new[0])
    return node
