"""Compiles a function with rewrites in it, so that the result can take its code's place."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from patchkit._checks.bodies.definitions import Definition, FunctionNode, follow, replaced
from patchkit._checks.bodies.sites import BodySite
from patchkit._checks.bodies.variables import assigned
from patchkit._declare.changes.rewrite import MATCHED, Rewrite, bound_name
from patchkit._errors import Refusal

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Placed(NamedTuple):
    """A rewrite, with its sites in one function."""

    rewrite: Rewrite
    sites: Sequence[BodySite]
    aliases: Mapping[str, str]
    """For each of its ``names``, the global under which the host's module holds the value."""

    def clash(self, other: Placed) -> BodySite | None:
        """A site where the two rewrites overlap, if any. Two hooks may share a site."""
        if self.rewrite.hook and other.rewrite.hook:
            return None
        return next((site for site in self.sites if any(map(site.overlaps, other.sites))), None)


def rewritten_tree(definition: Definition, rewrites: Sequence[Placed]) -> FunctionNode:
    """The function's tree with the rewrites applied. At a shared site, the later is outermost."""
    node = definition.node
    steps = [
        (site, placed) for placed in _kept_apart(definition, rewrites) for site in placed.sites
    ]
    # Work from the end and from the inside, so that the remaining paths stay valid.
    for site, placed in sorted(steps, key=lambda step: step[0].path, reverse=True):
        *block, last = site.path
        matched = [follow(node, site.path)]
        if isinstance(last, int):
            matched = follow(node, tuple(block))[last : last + site.length]
        new = _instance(list(placed.rewrite.new), placed.aliases, matched)
        node = replaced(node, site.path, site.length, new)
    return node


def _kept_apart(definition: Definition, rewrites: Sequence[Placed]) -> Iterator[Placed]:
    """The rewrites, with each new variable renamed if another rewrite uses the same name."""
    if len(rewrites) < 2:
        yield from rewrites
        return
    nodes = [[node for top in p.rewrite.new for node in ast.walk(top)] for p in rewrites]
    words = [{getattr(node, "id", None) or bound_name(node) for node in own} for own in nodes]
    hosts = {bound_name(node) for node in ast.walk(definition.node)}
    for number, placed in enumerate(rewrites):
        others = set().union(*words[:number], *words[number + 1 :])
        declared = [node for node in nodes[number] if isinstance(node, ast.Global | ast.Nonlocal)]
        shared = assigned(placed.rewrite.new) & others - hosts
        shared -= {name for node in declared for name in node.names}
        # `import a.b` cannot bind `a` under another name.
        shared -= {bound_name(n) for n in nodes[number] if "." in str(getattr(n, "name", ""))}
        renamed = {name: f"{name}_of_edit_{number}" for name in shared}
        yield placed._replace(aliases={**placed.aliases, **renamed})


def rewritten(definition: Definition, rewrites: Sequence[Placed]) -> CodeType:
    """Compile the function with the rewrites applied. Raises ``Refusal`` if they do not fit."""
    node, original = rewritten_tree(definition, rewrites), definition.code
    try:
        code = definition.compile(node)
        if unused := set(original.co_freevars) - set(code.co_freevars):
            code = definition.compile(_mentioning(node, sorted(unused)))
    except (SyntaxError, ValueError, TypeError) as error:
        raise Refusal(f"it does not compile there ({getattr(error, 'msg', error)})") from None
    _require_same_shape(original, code)
    return code


def _instance(template: Any, aliases: Mapping[str, str], matched: Sequence[Any]) -> Any:
    """A copy of the new code, with names filled in, at the position of the code it replaces."""
    first = matched[0]
    if isinstance(template, list):
        copies: list[Any] = []
        for item in template:
            is_kept = isinstance(item, ast.Expr) and getattr(item.value, "id", "") == MATCHED
            copies += matched if is_kept else [_instance(item, aliases, matched)]
        return copies
    if not isinstance(template, ast.AST):
        return template
    fields = {name: _instance(value, aliases, matched) for name, value in ast.iter_fields(template)}
    if isinstance(template, ast.Name):
        if template.id == MATCHED:
            return first.value if isinstance(first, ast.Expr) else first
        fields["id"] = aliases.get(template.id, template.id)
    elif (name := bound_name(template)) and name in aliases:
        fields[_binding_field(template)] = aliases[name]
    elif isinstance(template, ast.Nonlocal):
        fields["names"] = [aliases.get(name, name) for name in template.names]
    node: Any = type(template)(**fields)
    if "lineno" in node._attributes:
        node.lineno = node.end_lineno = first.lineno
        node.col_offset = first.col_offset
        is_one_line = first.end_lineno == first.lineno
        node.end_col_offset = first.end_col_offset if is_one_line else first.col_offset + 1
    return node


def _binding_field(node: ast.AST) -> str:
    """The field in which a node other than a ``Name`` has the variable that it binds."""
    return next(field for field in ("asname", "name", "arg", "rest") if field in node._fields)


def _mentioning(node: FunctionNode, variables: Sequence[str]) -> Any:
    """The function with dead code added that names these variables.

    A function's closure is fixed, so its code must go on naming each cell.
    """
    names: list[ast.expr] = [ast.Name(variable, ast.Load()) for variable in variables]
    dead = ast.If(ast.Constant(False), [ast.Expr(ast.Tuple(names, ast.Load()))], [])
    return replaced(node, ("body", len(node.body)), 0, [_instance(dead, {}, node.body[-1:])])


def _require_same_shape(original: CodeType, code: CodeType) -> None:
    if (original.co_flags ^ code.co_flags) & _YIELDS:
        effect = "make it a generator" if code.co_flags & _YIELDS else "remove its last yield"
        raise Refusal(f"it would {effect}, which its callers do not expect")
    gained = sorted(set(code.co_freevars) - set(original.co_freevars))
    if "__class__" in gained:
        raise Refusal("a bare super() works only where the body has one (write super(Class, self))")
    if gained:
        raise Refusal(
            f"it reads {gained[0]} of an enclosing function, which the body does not keep"
        )
    if lost := sorted(set(original.co_freevars) - set(code.co_freevars)):
        raise Refusal(f"it assigns to {lost[0]}, which belongs to an enclosing function")
