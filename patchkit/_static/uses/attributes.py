"""``attribute``: a field, method or enum member that the plugin reads must be there."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from patchkit._checks.findings import Kind
from patchkit._static.inference.members import Members, decorators, outside_provides
from patchkit._static.inference.values import (
    ANYTHING,
    Instance,
    Super,
    Value,
    is_class,
    is_function,
)
from patchkit._static.parsing.syntax import last_name, literal_key
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.uses.context import AuditContext, class_of, symbol_of
from patchkit._static.uses.rules import CheckResult, Problem, Rule

_LACKS = "{found} has no {subject} in {host}"


class AttributeRule(Rule):
    """A field, method or enum member that the plugin reads must be there."""

    kind, forms, error = "attribute", ("attribute",), AttributeError

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        node = use.node
        assert isinstance(node, ast.Attribute)
        values, name = context.values(use, node.value), node.attr
        receivers = [value for value in values if value != ANYTHING]
        if not receivers or "__" in name:
            return None
        if not all(map(class_of, receivers)):
            return None if use.is_store else _of_function(context, receivers[0], name)
        answers = [holder(context, receiver, name) for receiver in receivers]
        if found := next((answer for answer in answers if isinstance(answer, Members)), None):
            return (
                _of_member(context, use, found, receivers)
                if context.resolver.is_hosts(found.cls)
                else None
            )
        cls = class_of(receivers[0])
        assert cls
        bases = [members.cls for members in context.hosts(context.inference.mro(cls))]
        if True in answers or not bases:
            return None
        is_own_override = use.frame and getattr(use.frame.node, "name", None) == name
        if (
            isinstance(receivers[0], Super)
            and is_own_override
            and not context.reads_from(cls, name)
        ):
            return None  # nothing calls the method that this is in
        target = symbol_of(bases[0], name)
        if not _is_the_plugins(context, use, receivers, name):
            is_closed = None not in answers and ANYTHING not in values
            problem = _missing(context, use, cls, bases, is_closed)
        elif use.is_store or not any(context.had(symbol_of(base), name) for base in bases):
            return None
        else:
            doubt = context.finding(
                Kind.ATTRIBUTE,
                _LACKS,
                name,
                found=target.path[0],
                remark=", unless the plugin gives it one",
            )
            problem = Problem(doubt, is_proved_by_change=False, is_common=True)
        return CheckResult(target, {name: problem}, declaration=context.declaration(bases[0]))


def _of_member(
    context: AuditContext, use: Use, found: Members, receivers: list[Value]
) -> CheckResult:
    """The result for a member that the host has. It is a problem only if it is an ``InitVar``.

    That is only passed to ``__post_init__``, so reading it gives its default, if any.
    """
    name = getattr(use.node, "attr", "")
    binding = found.scope.names.get(name)
    line = found.scope.annotated.get(name) or (binding and binding.origins[-1])
    home = Defined(found.cls.module, line) if isinstance(line, ast.stmt) else found.cls
    result = CheckResult(symbol_of(found.cls, name), declaration=context.declaration(home))
    annotation = getattr(getattr(line, "annotation", None), "value", None)
    if (
        not (isinstance(annotation, ast.expr) and last_name(annotation) == "InitVar")
        or use.is_store
    ):
        return result
    mros = (context.inference.mro(each.cls) for each in receivers if isinstance(each, Instance))
    if any(members.stores(name) for mro in mros for members in mro) or is_class(receivers[0]):
        return result
    wording = "{found}.{subject} is an InitVar in {host}, so no instance keeps its value"
    finding = context.finding(Kind.ATTRIBUTE, wording, name, found=found.node.name)
    return result._replace(problems={name: Problem(finding, raises=False)})


def _of_function(context: AuditContext, value: Value, name: str) -> CheckResult | None:
    """The problem of reading a member from a host function, such as a class turned factory."""
    if not (is_function(value) and context.resolver.is_hosts(value)) or decorators(value.node):
        return None
    finding = context.finding(
        Kind.ATTRIBUTE,
        "{found} is a function in {host}, so it has no {subject}",
        name,
        found=symbol_of(value).name,
    )
    problem = Problem(finding, is_common=True)
    return CheckResult(
        symbol_of(value, name), {name: problem}, declaration=context.declaration(value)
    )


def holder(context: AuditContext, receiver: Value, name: str) -> Members | bool | None:
    """The class that defines a value's member; otherwise whether it exists, ``None`` if unknown."""
    if (key := (receiver, name)) not in context.holders:
        context.holders[key] = _holder(context, receiver, name)
    return context.holders[key]


def _holder(context: AuditContext, receiver: Value, name: str) -> Members | bool | None:
    assert isinstance(receiver, Instance | Super | Defined)
    bases = context.inference.searched(receiver)
    mro = [context.inference.members(base) for base in bases if isinstance(base, Defined)]
    for members in mro:
        stores = members.stores(name)
        if not context.resolver.is_hosts(members.cls):
            stores = [
                s for s in stores if not _follows_a_read(s[0].node, f"self.{name}", s[1].end[0])
            ]
        if members.declares(name) or stores:
            return members
    for members in mro:
        if context.resolver.is_hosts(members.cls) and members.mentions(name):
            return members
    answers = {outside_provides(base, name) for base in bases if isinstance(base, Outside)}
    if True in answers or hasattr(type if is_class(receiver) else object, name):
        return True
    is_open = any(
        members.is_open
        or any(
            context.resolver.may_add(members.cls.module, d, name)
            for d in members.node.decorator_list
        )
        for members in mro
    )
    return None if None in answers or is_open else False


def _is_the_plugins(context: AuditContext, use: Use, receivers: list[Value], name: str) -> bool:
    """Whether a subclass in the plugin has it, or the plugin sets it from outside."""
    if use.is_store:
        return context.reads(name)
    if name in context.added:
        return True
    classes = [cls for cls in map(class_of, receivers) if cls]
    is_loose = not any(isinstance(r, Super) or getattr(r, "is_exact", False) for r in receivers)
    subclasses = (subclass for cls in classes for subclass in context.subclasses(cls) if is_loose)
    if any(isinstance(holder(context, subclass, name), Members) for subclass in subclasses):
        return True
    for store in context.stores(name):
        scope = (store.frame or store.module).node
        if isinstance(store.node, ast.Attribute) and _follows_a_read(
            scope, ast.unparse(store.node), store.line
        ):
            continue
        owners = context.owners(store)
        if not owners or any(context.may_be(cls, owner) for cls in classes for owner in owners):
            return True
    return False


@lru_cache(maxsize=1024)
def _follows_a_read(scope: ast.AST, spelled: str, line: int) -> bool:
    """Whether the function reads the member before this store, which then adds no new one."""
    name, nodes = spelled.rpartition(".")[2], list(ast.walk(scope))
    uses = [
        n for n in nodes if isinstance(n, ast.Attribute) and n.attr == name and n.lineno <= line
    ]
    uses = [node for node in uses if ast.unparse(node) == spelled]
    # On one line, the right-hand side is read first.
    first = min(uses, key=lambda n: (n.lineno, isinstance(n.ctx, ast.Store)), default=None)
    return (
        first is not None
        and isinstance(first.ctx, ast.Load)
        and name not in map(literal_key, nodes)
    )


def _missing(
    context: AuditContext, use: Use, cls: Defined, bases: list[Defined], is_closed: bool
) -> Problem:
    name, base = getattr(use.node, "attr", ""), symbol_of(bases[0])
    wording = _LACKS + (", so setting it changes nothing" if use.is_store else "")
    finding = context.finding(Kind.ATTRIBUTE, wording, name, found=symbol_of(cls).name)
    if context.resolver.is_hosts(cls) and (subclass := _subclass_with(context, cls, name)):
        finding = finding._replace(remark=f", though {subclass} has")
        return Problem(finding, is_proved_by_change=False, is_common=True)
    certain = is_closed and not use.is_store and not _is_set_elsewhere(context, base.name, name)
    finding = finding._replace(certain=certain, hint=context.hint(base, name))
    return Problem(finding, is_common=True, raises=not use.is_store)


def _subclass_with(context: AuditContext, cls: Defined, name: str) -> str | None:
    """The name of a subclass in the same file that has the member, if there is one."""
    for node in cls.module.node.body:
        if isinstance(node, ast.ClassDef) and node is not cls.node and node.bases:
            own, *bases = context.inference.mro(Defined(cls.module, node))
            if any(base.node is cls.node for base in bases) and (
                own.declares(name) or own.stores(name)
            ):
                return node.name
    return None


def _is_set_elsewhere(context: AuditContext, cls: str, name: str) -> bool:
    """Whether the host sets it from outside, or has it in a file with a subclass."""
    store, subclass = rf"\.{name}(?<!\bself\.{name})\s*=(?!=)", rf"\nclass \w+\([^)]*\b{cls}\b"
    texts = (text for _, text in context.texts_with(name))
    return any(
        re.search(store, text) or (cls in text and re.search(subclass, text)) for text in texts
    )
