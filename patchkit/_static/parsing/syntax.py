"""Small helpers over ``ast``."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

from patchkit._static.files.trees import Unreadable

Function = ast.FunctionDef | ast.AsyncFunctionDef


_NEWER_SYNTAX = (
    (15, r"^\s*lazy (import|from) |[\[({]\*+\w.* for "),
    (14, r"^\s*except\*? [\w.]+, |(?<![\w\"'])r?t[\"']"),
    (13, r"^\s*(type|class|def|async def) \w+\[[^\]]*="),
    (12, r"^\s*(type \w+ *[=\[]|(class|def|async def) \w+\[)|\b[rR]?[fF][\"'].*\{"),
    (11, r"^\s*except ?\*|\[\*|: \*\w"),
)


def decode(content: bytes, path: str) -> str:
    """A source file's text, decoded as Python would. Raises ``Unreadable``."""
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeDecodeError) as error:
        raise Unreadable(f"{path} cannot be decoded: {error}") from error


def parse(text: str, path: str) -> ast.Module:
    """A source file's tree. Raises ``Unreadable``."""
    tree = _compile(text, path, ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.Module)
    return tree


def bytecode_of(statements: list[ast.stmt], path: str) -> CodeType:
    """Compile statements without running them."""
    code = _compile(ast.Module(statements, []), path, 0)
    assert isinstance(code, CodeType)
    return code


def _compile(source: str | ast.Module, path: str, flags: int) -> object:
    try:
        with warnings.catch_warnings():
            # Someone else's invalid escape sequences are not ours to report.
            warnings.simplefilter("ignore")
            return compile(source, path, "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        problem = f"{path}:{error.lineno or 1}: syntax error: {error.msg}"
        raise Unreadable(problem + _newer_python(error)) from error
    except (MemoryError, RecursionError, ValueError) as error:
        raise Unreadable(f"{path} cannot be parsed: {error}") from error


def _newer_python(error: SyntaxError) -> str:
    """Advice to use a newer Python, if the line looks like a newer one's syntax."""
    for minor, pattern in _NEWER_SYNTAX:
        if sys.version_info < (3, minor) and re.search(pattern, error.text or ""):
            return f"; Python 3.{minor} may read it, so run patchkit with that or a later one"
    return ""


@contextmanager
def walking(path: str) -> Iterator[None]:
    """Turn a ``RecursionError`` from walking a tree into an ``Unreadable`` that names the file."""
    try:
        yield
    except RecursionError as error:
        raise Unreadable(f"{path} is nested too deeply to be analysed") from error


def dotted(node: ast.AST) -> list[str]:
    """The parts of an expression such as ``a.b.c``; none for any other expression."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute) and (outer := dotted(node.value)):
        return [*outer, node.attr]
    return []


def last_name(node: ast.AST) -> str:
    """The last name in an expression: ``"c"`` for ``a.b.c`` and for ``a.b.c(...)``."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def literal_key(node: ast.AST | None) -> str | int | None:
    """The string or integer that a node is, if it is a literal one."""
    is_key = isinstance(node, ast.Constant) and type(node.value) in (str, int)
    return node.value if is_key else None  # type: ignore[union-attr]


def absolute_module(node: ast.ImportFrom, path: str) -> str:
    """The module that a ``from`` import in the file at ``path`` names."""
    package = path.split("/")[: -node.level] if node.level else []
    return ".".join([*package, *filter(None, [node.module])])
