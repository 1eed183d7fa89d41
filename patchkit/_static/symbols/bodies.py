"""The functions behind a symbol, as far as source tells which ones the engine would find."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from functools import partial
from typing import TypeGuard

from patchkit._checks.bodies.definitions import FunctionNode, Outline, first_line, is_kernel
from patchkit._checks.bodies.judging import HostBody
from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Target
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import last_name
from patchkit._static.symbols.classes import KEEP_SIGNATURE
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Package

# Decorators from outside the host that are known to call the function which they are given.
_CALL_THROUGH = KEEP_SIGNATURE | {"compile", "wraps"}
_NOT_THE_BODY = frozenset({"overload", "setter", "deleter"})
_NO_FUNCTIONS = (ast.ClassDef, ast.Constant, ast.Dict, ast.Lambda, ast.List, ast.Set, ast.Tuple)


_obstacle = partial(Finding, Kind.MISSING_SITE, waivable=False)
_doubt = partial(Finding, Kind.MISSING_SITE, certain=False)


def functions_of(facts: SourceFacts, symbol: Target, host: str) -> Iterator[Defined | Finding]:
    """The definition of a symbol in each branch, and the findings that stand in an edit's way."""
    things = facts.find(symbol).things
    unseen = _doubt("the source of {host} does not show the body of {subject}", symbol, host=host)
    if not things:
        yield unseen
    for thing in things:
        node = (assigned_value(thing.node) or thing.node) if isinstance(thing, Defined) else None
        if isinstance(thing, Package) or isinstance(node, _NO_FUNCTIONS):
            yield _obstacle("{subject} in {host} is not a function made by def", symbol, host=host)
        elif not (isinstance(thing, Defined) and isinstance(node, FunctionNode)):
            yield unseen
        elif not _NOT_THE_BODY.intersection(map(last_name, node.decorator_list)):
            yield from _obstacles(facts, symbol, thing, node, host)
            yield thing


def bodies_of(
    facts: SourceFacts, symbol: Target, host: str, added: Collection[str]
) -> Iterator[HostBody | Finding]:
    """The bodies that an edit of the symbol would change, and the findings in its way."""
    for found in functions_of(facts, symbol, host):
        yield _body(facts, found, added) if isinstance(found, Defined) else found


def _body(facts: SourceFacts, function: Defined, added: Collection[str]) -> HostBody | Finding:
    module, node = function.module, function.node
    assert isinstance(node, FunctionNode)
    outline = Outline(module.path, module.text, module.node)
    try:
        definition = outline.definition(node.name, first_line(node))
        if not (definition and definition.code):
            return _doubt("{subject} cannot be compiled by itself", f"{module.path}:{node.lineno}")
    except SyntaxError as error:
        place = f"{module.path}:{error.lineno}"
        return _doubt("{subject} does not compile: {found}", place, found=error.msg)

    def has_global(name: str) -> bool | None:
        symbol = Target(module.name, (name,))
        if str(symbol) in added:
            return True
        if name in module.scope.for_type_checkers and name not in module.scope.names:
            return False  # a module's __getattr__ does not serve the module's own code
        return facts.exists(symbol)

    return HostBody(definition, module.name, has_global)


def _obstacles(
    facts: SourceFacts, symbol: Target, function: Defined, node: FunctionNode, host: str
) -> Iterator[Finding]:
    cls = None if symbol.is_entry else facts.resolver.lookup(symbol.module, symbol.owner_path)
    if owner := cls and cls.only_class():
        for base in facts.resolver.mro(owner)[1:]:
            if isinstance(base, Defined) and isinstance(base.node, ast.ClassDef):
                binding = base.module.scope_of(base.node).names.get(node.name)
                if binding and node in binding.origins and base.node.name != symbol.path[-2]:
                    wording = (
                        "{subject} is inherited in {host}, and its body serves other classes too "
                        "(name {found})"
                    )
                    home = f"{base.module.name}:{base.node.name}.{node.name}"
                    yield _obstacle(wording, symbol, found=home, host=host)
    for decorator in () if is_kernel(node) else node.decorator_list:
        if last_name(decorator) not in _CALL_THROUGH:
            callee = getattr(decorator, "func", decorator)
            found = facts.resolver.evaluate(function.module, callee).things
            nodes = [thing.node if isinstance(thing, Defined) else None for thing in found]
            if not nodes or not all(_keeps_it(other, callee is decorator) for other in nodes):
                wording = "@{found} on {subject} may keep its body from running"
                yield _doubt(wording, symbol, found=ast.unparse(callee))


def _keeps_it(decorator: ast.AST | None, is_direct: bool) -> bool:
    """Whether a decorator does more with its function than to read its name and docstring."""
    if not isinstance(decorator, FunctionNode):
        return False
    nodes = list(ast.walk(decorator))
    borrowed = [n.args[0] for n in nodes if _is_wraps(n)]
    names = {ast.unparse(node) for node in borrowed}
    names |= {a.arg for a in decorator.args.args[:1] if is_direct and a.arg not in ("self", "cls")}
    idle = borrowed + [n.value for n in nodes if isinstance(n, ast.Attribute) and "__" in n.attr]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in idle}
    return set(filter(str.isidentifier, names)) <= used


def _is_wraps(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and last_name(node) == "wraps" and bool(node.args)
