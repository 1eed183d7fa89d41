"""The entries of a mapping, as far as the module that defines it shows them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from patchkit._static.parsing.scopes import assigned_value, assignment_targets
from patchkit._static.parsing.syntax import Function, last_name, literal_key
from patchkit._static.symbols.lookups import MISSING, Defined, Lookup, Thing, unknown

Key = str | int


def find_entry(mapping: Thing, key: Key) -> Lookup:
    """Look for a key in a mapping."""
    if not isinstance(mapping, Defined) or not isinstance(mapping.node, ast.Assign | ast.AnnAssign):
        return unknown("the mapping is made at run time")
    entries = known_entries(mapping)
    if key in entries:
        return Lookup(True, (Defined(mapping.module, entries[key]),))
    name, value = _name(mapping.node), assigned_value(mapping.node)
    # An empty literal is a registry that other modules fill.
    if mapping.module.literal_keys(value) and not any(_writes(mapping.module.node, name)):
        return MISSING
    return unknown(f"{name} is filled at run time")


def known_entries(mapping: Defined) -> dict[Key, ast.AST]:
    """The entries in a mapping's literal, and those that its module's top level adds."""
    if not isinstance(mapping.node, ast.Assign | ast.AnnAssign):
        return {}
    name, module = _name(mapping.node), mapping.module.node
    pairs = list(literal_pairs(assigned_value(mapping.node)))
    registrars = {
        node.name
        for node in ast.walk(module)
        if isinstance(node, Function) and any(_writes(node, name))
    }
    for statement in module.body:
        if isinstance(statement, ast.Assign):
            pairs += [
                (literal_key(target.slice), statement.value)
                for target in statement.targets
                if isinstance(target, ast.Subscript) and last_name(target.value) == name
            ]
        calls = [getattr(statement, "value", None), *getattr(statement, "decorator_list", ())]
        for call in calls:
            if isinstance(call, ast.Call) and last_name(call) in registrars:
                first = [*call.args, *(keyword.value for keyword in call.keywords), None][0]
                pairs.append((literal_key(first), statement))
    return {key: node for key, node in pairs if key is not None}


def literal_pairs(node: ast.expr | None) -> Iterator[tuple[Key | None, ast.AST]]:
    """The keys and values of a ``{...}`` or a ``dict(...)``."""
    if isinstance(node, ast.Dict):
        yield from zip(map(literal_key, node.keys), node.values, strict=True)
    elif isinstance(node, ast.Call) and last_name(node) == "dict":
        yield from ((keyword.arg, keyword.value) for keyword in node.keywords)


def _name(statement: ast.Assign | ast.AnnAssign) -> str:
    return last_name(assignment_targets(statement)[0])


def _writes(root: ast.AST, name: str) -> Iterator[bool]:
    for node in ast.walk(root):
        if isinstance(node, ast.Subscript):
            yield isinstance(node.ctx, ast.Store) and last_name(node.value) == name
        elif isinstance(node, ast.Attribute):
            yield node.attr in ("update", "setdefault") and last_name(node.value) == name
        elif isinstance(node, ast.AugAssign):
            yield last_name(node.target) == name
