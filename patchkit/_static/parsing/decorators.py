"""Whether a class decorator may give the class a member, as far as its source shows."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function, last_name

_HARMLESS = frozenset({"final", "runtime_checkable", "unique"})
_ADD_DUNDERS = frozenset({"dataclass", "total_ordering"})
_RESHAPERS = frozenset({"setattr", "type", "new_class", "make_dataclass", "exec"})


def standard_may_add(decorator: str, name: str) -> bool | None:
    """Whether a standard library decorator may add the member; ``None`` for other decorators."""
    if decorator in _ADD_DUNDERS:
        return name.startswith("__")
    return False if decorator in _HARMLESS else None


def source_may_add(module: Module, decorator: ast.AST, name: str) -> bool:
    """Whether a decorator, or a function of its module that it names, may add the member."""
    if name.startswith("__") or not isinstance(decorator, Function):
        return True
    for node in _reachable(module, decorator, {decorator}):
        if isinstance(node, ast.ClassDef):
            return True
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if node.attr in (name, "__bases__"):
                return True
        elif isinstance(node, ast.Call) and last_name(node) in _RESHAPERS and len(node.args) > 1:
            return True
    return False


def _reachable(module: Module, function: ast.AST, seen: set[ast.AST]) -> Iterator[ast.AST]:
    for node in ast.walk(function):
        yield node
        binding = module.scope.names.get(node.id) if isinstance(node, ast.Name) else None
        for origin in binding.origins if binding else ():
            if isinstance(origin, Function) and origin not in seen:
                seen.add(origin)
                yield from _reachable(module, origin, seen)
