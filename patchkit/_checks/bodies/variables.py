"""Whether an edit leaves a function reading a variable that has no value yet."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from patchkit._checks.bodies.definitions import FunctionNode
from patchkit._declare.changes.rewrite import bound_name

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# The fields that run first, where that is not the order in which they are listed.
_FIRST = ("iter", "value")


def is_read_too_early(function: FunctionNode, name: str) -> bool:
    """Whether the first thing that the body does with a name, in the order of its lines, is to
    read it."""
    if any(bound_name(node) == name for node in ast.iter_child_nodes(function.args)):
        return False
    return next((read for line in function.body for read in _reads(line, name)), False)


def _reads(node: ast.AST, name: str) -> Iterator[bool]:
    """True for each read, and false for each assignment."""
    if isinstance(node, ast.Name):
        yield from [isinstance(node.ctx, ast.Load)] if node.id == name else []
        return
    if bound_name(node) == name:
        yield False
    if isinstance(node, _SCOPES):
        return
    if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) == name:
        yield True
    # A loop's later line runs before its earlier one, and a comprehension's before its element.
    is_loop = isinstance(node, _LOOPS) or hasattr(node, "generators")
    if is_loop and any(bound_name(inner) == name for inner in ast.walk(node)):
        yield False
    first = [child for field in _FIRST if isinstance(child := getattr(node, field, 0), ast.AST)]
    for child in dict.fromkeys([*first, *ast.iter_child_nodes(node)]):
        yield from _reads(child, name)
