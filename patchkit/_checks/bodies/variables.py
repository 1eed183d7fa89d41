"""Finds the variables that a function reads before they can have a value."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from patchkit._checks.bodies.definitions import FunctionNode
from patchkit._declare.changes.rewrite import bound_name

_Scope = FunctionNode | ast.Lambda
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_EXITS = (ast.Return, ast.Raise)

_Bound = frozenset[str] | None
"""The variables that may have a value at a point; ``None`` where no call gets that far."""


def unbound_reads(function: FunctionNode) -> set[tuple[int, str]]:
    """The variables read before they have a value, as (function's line, name), nested ones too."""
    scopes = (node for node in ast.walk(function) if isinstance(node, _Scope))
    return {(scope.lineno, name) for scope in scopes for name in _Flow(scope).unbound}


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that this code binds in the scope that it stands in."""
    return set(filter(None, map(bound_name, _in_scope(nodes))))


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _Scope | ast.ClassDef):
            yield from _in_scope(ast.iter_child_nodes(node))


def _declared(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}


def _either(*ends: _Bound) -> _Bound:
    reached = [end for end in ends if end is not None]
    return frozenset().union(*reached) if reached else None


class _Flow:
    """Follows one function's own statements in the order in which they run."""

    def __init__(self, scope: _Scope) -> None:
        body = scope.body if isinstance(scope.body, list) else [scope.body]
        self._locals = assigned(body) - _declared(_in_scope(body))
        self._next_round = frozenset[str]()
        """What the loops around this point assign, which a branch may find in a later round."""

        self.unbound: set[str] = set()
        self._run(body, frozenset(assigned([scope.args])))

    def _run(self, nodes: Iterable[ast.AST | None], bound: _Bound) -> _Bound:
        for node in filter(None, nodes):
            if bound is not None:
                bound = self._step(node, bound)
        return bound

    def _branch(self, nodes: Iterable[ast.AST], bound: _Bound) -> _Bound:
        return self._run(nodes, None if bound is None else bound | self._next_round)

    def _step(self, node: ast.AST, bound: frozenset[str]) -> _Bound:
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                return bound | {node.id}
            self.unbound |= {node.id} & self._locals - bound
            return bound - {node.id} if isinstance(node.ctx, ast.Del) else bound
        if isinstance(node, _Scope | ast.ClassDef):  # its body is a scope of its own
            heads = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ())]
            heads += node.args.defaults if isinstance(node, _Scope) else ()
            self._run(heads, bound)
            return bound | assigned([node]) | _declared(ast.walk(node))
        if isinstance(node, _COMPREHENSIONS):
            self._run([node.generators[0].iter], bound)
            own = assigned(clause.target for clause in node.generators)
            if not isinstance(node, ast.GeneratorExp):  # which runs when it is consumed
                self._branch(ast.iter_child_nodes(node), bound | own | assigned([node]))
            return bound | assigned([node])
        if isinstance(node, ast.If):
            start = self._run([node.test], bound)
            ends = [self._branch(block, start) for block in (node.body, node.orelse)]
            is_guard = any(isinstance(n, ast.Continue) for n in _in_scope([node]))
            return self._joined(ends, bound, node, keeps_next_round=is_guard)
        if isinstance(node, _LOOPS):
            return self._loop(node, bound)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return self._run([node.value, *targets], bound) if node.value else bound
        if isinstance(node, ast.AugAssign):
            self.unbound |= assigned([node.target]) & self._locals - bound
            return self._run([node.value, node.target], bound)
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Match | ast.Assert) or hasattr(
            node, "handlers"
        ):
            return self._alternatives(node, bound)
        end = self._run(ast.iter_child_nodes(node), bound | {bound_name(node) or ""})
        if isinstance(node, ast.With | ast.AsyncWith) and end is None:  # it may swallow an error
            return bound | assigned([node])
        return None if isinstance(node, _EXITS) else end

    def _joined(
        self, ends: list[_Bound], before: frozenset[str], node: ast.AST, keeps_next_round: bool
    ) -> _Bound:
        """The variables that may be bound after an ``if``.

        What follows it runs in a loop's first round too, unless a branch may skip it with
        ``continue``.
        """
        end = _either(*ends)
        if end is None or keeps_next_round:
            return end
        return end - (self._next_round - before - assigned([node]))

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, bound: frozenset[str]) -> _Bound:
        head = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
        inside, outer = list(_in_scope(node.body)), self._next_round
        updated = {id(n.target) for n in inside if isinstance(n, ast.AugAssign)}
        given = {name for n in inside if id(n) not in updated and (name := bound_name(n))}
        self._next_round = outer | given | _declared(ast.walk(node))
        start = self._run(head, bound)
        end = self._run(node.body, None if start is None else start | outer)
        self._next_round = outer
        after = _either(start, end, bound | given)
        return _either(after, self._run(node.orelse, after))

    def _alternatives(self, node: ast.AST, bound: frozenset[str]) -> _Bound:
        """A ``try``, ``match``, ``assert`` or ``a if b else c``: only its first part must run."""
        parts, handlers = list(ast.iter_child_nodes(node)), getattr(node, "handlers", ())
        certain = len(vars(node)["body"]) if hasattr(node, "handlers") else 1
        inside = bound | assigned([node])
        caught = " ".join(ast.unparse(h.type) if h.type else "NameError" for h in handlers)
        if "NameError" not in caught and "UnboundLocalError" not in caught:
            self._run(parts[:certain], bound | self._next_round if handlers else bound)
        for part in parts[certain:]:
            self._branch([part], inside)
        # The name after `except ... as` is deleted at the end of its block.
        return bound | {
            name
            for each in _in_scope([node])
            if not isinstance(each, ast.ExceptHandler) and (name := bound_name(each))
        }
