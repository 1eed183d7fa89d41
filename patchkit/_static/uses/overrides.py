"""``override``: a method must take the host's calls, give what they expect, and still be called."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice

from patchkit._checks.findings import Kind, successor
from patchkit._checks.subclasses import Override, override_mismatches
from patchkit._static.inference.members import Members, decorators
from patchkit._static.inference.values import ANYTHING, Instance, Method, is_function
from patchkit._static.parsing.scopes import assignment_targets
from patchkit._static.parsing.syntax import Function, dotted, last_name
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.facts import SourceFacts, body_of
from patchkit._static.symbols.lookups import Defined
from patchkit._static.uses.context import AuditContext, symbol_of
from patchkit._static.uses.host_calls import NO_CALL_FAILS, calls_of_method, would_fail
from patchkit._static.uses.results import result_misfit
from patchkit._static.uses.rules import GONE, CheckResult, Problem, Rule

_Problems = Iterator[tuple[Hashable, Problem]]


class OverrideRule(Rule):
    """A method must take the host's calls, give what they expect, and still be called.

    A base, and whatever ``isinstance`` tests for, must still be a class.
    """

    kind, forms, verb = "override", ("function", "member", "as class"), "overrides"

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        if use.how == "as class":
            return _as_class(context, use)
        if (
            not (use.frame and isinstance(use.frame.node, ast.ClassDef))
            or use.frame.node in context.overlays
        ):
            return None
        cls, function = (
            Defined(context.module(use), use.frame.node),
            Defined(context.module(use), use.node),
        )
        name = getattr(use.node, "name", "")
        if isinstance(use.node, ast.Assign | ast.AnnAssign) and use.node.value:
            values = context.inference.of(cls.module, use.frame.outer, use.node.value)
            value = (
                values[0].function
                if values and isinstance(values[0], Method)
                else next(iter(values), None)
            )
            if len(values) != 1 or not is_function(value) or context.resolver.is_hosts(value):
                return None
            function, name = value, last_name(assignment_targets(use.node)[0])
        if {"setter", "deleter", "overload"} & decorators(function.node):
            return None
        results: list[CheckResult] = []
        for user in context.users_of_mixin(cls) or [cls]:
            mro = context.inference.mro(user)
            if next((m.node for m in mro if name in m.scope.names), cls.node) is cls.node:
                results += filter(None, [_override(context, mro, name, function)])
        return next((result for result in results if result.problems), next(iter(results), None))


def _as_class(context: AuditContext, use: Use) -> CheckResult | None:
    assert isinstance(use.node, ast.expr)
    values = [value for value in context.values(use, use.node) if value != ANYTHING]
    first = values[0] if values else None
    if not isinstance(first, Defined) or not context.resolver.is_hosts(first):
        return None
    result = CheckResult(symbol_of(first), declaration=context.declaration(first))
    if not all(map(is_function, values)):
        return result
    wording = "{subject} is a function in {host}, and the plugin uses it as a class"
    finding = context.finding(Kind.OVERRIDE, wording, result.target, certain=True)
    return result._replace(problems={"class": Problem(finding)})


def _override(
    context: AuditContext, mro: Sequence[Members], name: str, function: Defined
) -> CheckResult | None:
    method, hosts = function.node, context.hosts(mro)
    assert isinstance(method, Function)
    if not hosts:
        return None
    found = context.inference.method(hosts, name)
    if found is None:
        return _not_in_host(context, mro[0].cls, hosts, name)
    # If the host's method only forwards its arguments, as forward_oot does, check its callee.
    owner, theirs = context.inference.method(hosts, _passes_on_to(found[1])) or found
    target, home = symbol_of(owner.cls, theirs.name), Defined(owner.cls.module, theirs)
    pair = Override(target.qualname, node_routine(method, None), node_routine(theirs, None))
    problems = {} if only_raises(method) else dict(_signature(context, mro, name, pair))
    if any("Protocol" in ast.unparse(base) for base in owner.node.bases):
        # These are only doubts: a Protocol describes the classes that the host builds, and a plugin
        # may list it for other ends.
        problems = {
            k: p._replace(finding=p.finding._replace(certain=False)) for k, p in problems.items()
        }
    ours, original = (
        Method(function, mro[0].cls, Instance(mro[0].cls)),
        Method(home, owner.cls, Instance(owner.cls)),
    )
    is_private = name.startswith("_") and context.reads_from(mro[0].cls, name)
    if not is_private and (misfit := result_misfit(context, pair.name, ours, original)):
        problems["result"] = Problem(misfit, is_common=True, raises=False)
    if name == "__init__" and not _calls_init(method, mro, owner):
        problems.update(_skipped_fields(context, mro, hosts))
    is_drift = context.with_drift and not only_raises(method)
    is_drift = is_drift and not always_calls(
        method, lambda callee: last_name(callee) == name and _is_base(callee)
    )
    return CheckResult(
        target, problems, body_of([home]).text if is_drift else "", context.declaration(home)
    )


def only_raises(method: Function) -> bool:
    """Whether a method is not meant to be called."""
    lines = method.body[bool(ast.get_docstring(method)) :]
    return bool(lines) and isinstance(lines[0], ast.Raise)


def always_calls(function: Function, is_original: Callable[[ast.expr], bool]) -> bool:
    """Whether the function always calls the original before it returns, so it cannot drift."""

    def calls(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and is_original(node.func):
            return True
        if isinstance(node, ast.IfExp):
            return calls(node.test) or (calls(node.body) and calls(node.orelse))
        if isinstance(node, ast.BoolOp):
            return calls(node.values[0])
        is_later = isinstance(node, Function | ast.Lambda | ast.ClassDef) or hasattr(
            node, "generators"
        )
        return not is_later and any(map(calls, ast.iter_child_nodes(node)))

    def covers(block: Sequence[ast.stmt]) -> bool | None:
        """Whether the block always makes the call; ``None`` if its end is reached without it."""
        for line in block:
            found: set[bool | None] = {calls(line) or None}
            if isinstance(line, ast.If):
                found = {True} if calls(line.test) else {covers(line.body), covers(line.orelse)}
            elif isinstance(line, ast.With | ast.AsyncWith | ast.Try):
                found = {covers(line.body)}
            elif isinstance(line, ast.For | ast.AsyncFor | ast.While | ast.Match):
                found = {False if any(isinstance(n, ast.Return) for n in ast.walk(line)) else None}
            elif isinstance(line, ast.Return | ast.Raise):
                found = {calls(line) or isinstance(line, ast.Raise)}
            if False in found or found == {True}:
                return False not in found
        return None

    return covers(function.body) is True


def _is_base(callee: ast.expr) -> bool:
    """Whether a method is taken from ``super()`` or from a class that is named."""
    owner = last_name(getattr(callee, "value", callee))
    return owner == "super" or owner[:1].isupper()


def _passes_on_to(method: Function) -> str:
    call = getattr(method.body[-1], "value", None)
    is_open = method.args.vararg and method.args.kwarg and len(method.args.args) == 1
    is_call = isinstance(call, ast.Call) and dotted(call.func)[:-1] == ["self"]
    passes = is_open and is_call and call and ast.unparse(call).endswith("(*args, **kwargs)")
    return last_name(call) if passes and call else ""


def _signature(
    context: AuditContext, mro: Sequence[Members], name: str, pair: Override
) -> _Problems:
    if not override_mismatches(pair, strict=True):
        return
    cls = mro[0]
    # A class that the plugin builds itself may take what it likes.
    is_own = context.calls(cls.node.name) or context.subclasses(cls.cls)
    if name == "__init__" and is_own and not context.hands_over(cls.node.name):
        return
    supplied = int(pair.original.form != "staticmethod"), int(pair.new.form != "staticmethod")
    fails = would_fail(context, pair, supplied, calls_of_method(context, name, mro))
    wording = (
        "the override does not fit {subject} in {host}" + NO_CALL_FAILS[fails] + ": it {found}"
    )
    is_guess = name == "__init__" or not (pair.new.exact and pair.original.exact)
    for mismatch in override_mismatches(pair, strict=bool(fails)):
        finding = context.finding(
            Kind.OVERRIDE, wording, pair.name, found=mismatch, certain=bool(fails) and not is_guess
        )
        yield (
            mismatch[:2],
            Problem(
                finding, bool(fails), is_common=fails is False or name == "__init__", raises=False
            ),
        )


def _calls_init(method: Function, mro: Sequence[Members], owner: Members) -> bool:
    """Whether a constructor calls that of ``owner``, and not only one of a class above it."""
    below = {members.node.name for members in mro[: mro.index(owner)]}
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute) and node.attr == "__init__":
            after = [last_name(each) for each in getattr(node.value, "args", ())[:1]]
            if (
                below.issuperset(after)
                if last_name(node.value) == "super"
                else last_name(node.value) not in _names_above(mro, owner)
            ):
                return True
    return False


def _names_above(mro: Sequence[Members], owner: Members) -> set[str]:
    above = mro[mro.index(owner) :]
    return {last_name(base) for members in above for base in members.node.bases} | {
        m.node.name for m in above[1:]
    }


def _skipped_fields(
    context: AuditContext, mro: Sequence[Members], hosts: list[Members]
) -> _Problems:
    """The fields that inherited methods read, and that only the skipped host ``__init__`` sets."""
    found = context.inference.method(hosts, "__init__")
    assert found
    owner, init = found
    fields = {n.partition(".")[2] for n in owner.frame_of(init).bindings if n.startswith("self.")}
    inherited = [
        method
        for members in hosts
        for name in members.scope.names
        if (method := members.method(name)) and name != "__init__"
        if context.inference.method(mro, name) == (members, method)
    ]
    reads = {
        m: {last_name(n) for n in ast.walk(m) if dotted(n)[:-1] == ["self"]} for m in inherited
    }
    called = {name for names in reads.values() for name in names}
    running = [
        m for m in inherited if m.name[0] != "_" or m.name in called or context.reads(m.name)
    ]
    for name in sorted(fields):
        stores = (frame.node for members in mro for frame, _ in members.stores(name))
        is_set = any(m.scope.names.get(name) for m in mro) or any(n is not init for n in stores)
        reader = next((method for method in running if name in reads[method]), None)
        if reader and not (is_set or context.stores(name)):
            wording = (
                "the override skips {wanted}.__init__ in {host}: "
                "{found} reads {subject}, which only that sets"
            )
            finding = context.finding(
                Kind.OVERRIDE, wording, name, wanted=owner.node.name, found=reader.name
            )
            yield ("field", name), Problem(finding, is_common=True, needs_older=True, raises=False)


def _not_in_host(
    context: AuditContext, cls: Defined, hosts: list[Members], name: str
) -> CheckResult | None:
    target = symbol_of(hosts[0].cls, name)
    if name == "__init__" and (generated := context.constructor(hosts[0].cls)):
        return CheckResult(symbol_of(generated[1], name))
    if name.startswith("__") or any(m.declares(name) or m.stores(name) for m in hosts):
        return None
    if not any(context.had(symbol_of(members.cls), f"def {name}(") for members in hosts):
        return None
    if context.reads_from(cls, name):
        return None  # the plugin calls it itself
    finding = context.finding(
        Kind.OVERRIDE, "{found} has no {subject} in {host}", name, found=target.path[0]
    )
    may_call = any(members.mentions(name) for members in hosts) or _is_still_called(context, name)
    if may_call:
        finding = finding._replace(remark=", which may still call it")
    else:
        wording, hint = (
            finding.wording + ", so the override is never called",
            context.hint(symbol_of(hosts[0].cls), name),
        )
        # If no new method may have taken over, the host just stopped calling it: that is drift.
        kind = Kind.OVERRIDE if _has_successor(context, cls, hosts, name) else Kind.BODY_CHANGED
        finding = finding._replace(kind=kind, wording=wording, hint=hint)
    problem = Problem(finding, not may_call, is_common=True, needs_older=True, raises=False)
    return CheckResult(target, {GONE: problem}, declaration=context.declaration(hosts[0].cls))


def _has_successor(context: AuditContext, cls: Defined, hosts: list[Members], name: str) -> bool:
    """Whether the plugin lacks a new host method that is like this one in name or parameters."""
    own = [members for members in context.inference.mro(cls) if members not in hosts]
    ours = context.inference.method(own, name)

    def parameters(method: Function | None) -> list[str] | None:
        return [each.arg for each in method.args.args[1:]] if method else None

    for members in hosts:
        symbol = symbol_of(members.cls)
        methods = (each for each in members.scope.names if members.method(each))
        new = [
            each
            for each in methods
            if not context.had(symbol, f"def {each}(")
            and not any(each in m.scope.names for m in own)
        ]
        is_alike = any(
            parameters(members.method(each)) == parameters(ours[1] if ours else None)
            for each in new
        )
        if context.had(symbol, f"def {name}(") and (is_alike or successor(name, new)):
            return True
    return False


def _is_still_called(context: AuditContext, name: str) -> bool:
    """Whether the host names the method as often as before, though none of its classes has it."""
    use = re.compile(
        rf"{name}(?:(?<=\.{name})(?<!self\.{name})(?<!\(\)\.{name})\b|(?<=[\"']{name})[\"'])"
    )

    def count(facts: SourceFacts) -> int:
        return sum(
            len(use.findall(text)) for _, text in facts.index(context.host.package).texts_with(name)
        )

    if context.texts_with(f"def {name}(") or not (now := count(context.facts)):
        return False
    return all(count(older) <= now for older in islice(context.facts.older(), 1))
