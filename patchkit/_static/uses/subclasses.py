"""A subclass as a whole: its base must be a class, and it must have each abstract method."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence

from patchkit._checks.findings import Kind
from patchkit._checks.subclasses import Override, SubclassInfo
from patchkit._declare import Target
from patchkit._static.inference.members import Members, decorators
from patchkit._static.inference.values import is_class
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.uses.context import AuditContext, symbol_of
from patchkit._static.uses.rules import CheckResult, Problem, Rule


class AbstractRule(Rule):
    """A subclass that is meant to be built must implement each abstract method of the host's."""

    kind, forms = "abstract", ("class",)

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        cls = Defined(context.module(use), use.node)
        mro = context.inference.mro(cls)
        own, hosts = mro[0], context.hosts(mro)
        is_base = _abstract_methods([own]) or any(last_name(b) == "ABC" for b in own.node.bases)
        if not hosts or is_base or own.node in context.overlays:
            return None
        name = own.node.name
        if context.subclasses(cls) and not (context.calls(name) or context.hands_over(name)):
            return None
        is_enforced, may_be_supplied = _is_enforced(context, cls), _has_outside_base(context, cls)
        problems: dict[Hashable, Problem] = {}
        target, home = symbol_of(hosts[0].cls), hosts[0].cls
        for method, (owner, node) in _abstract_methods(mro).items():
            raises = any(isinstance(line, ast.Raise) for line in node.body)
            if context.resolver.is_hosts(owner.cls) and (is_enforced or raises):
                if not problems:
                    target, home = symbol_of(owner.cls, method), Defined(owner.cls.module, node)
                on_instances = not {"staticmethod", "classmethod"} & decorators(node)
                certain = (
                    is_enforced and not may_be_supplied and (on_instances or context.calls(name))
                )
                wording = "{wanted} lacks {subject}, which is abstract in {found} in {host}"
                finding = context.finding(
                    Kind.ABSTRACT,
                    wording,
                    method,
                    wanted=name,
                    found=owner.node.name,
                    certain=certain,
                )
                problems[method] = Problem(finding, is_common=not is_enforced)
        return CheckResult(target, problems, declaration=context.declaration(home))


def subclass_info(context: AuditContext, cls: Defined) -> SubclassInfo:
    """What the engine would see of a class that a patch installs, read from source."""
    mro = context.inference.mro(cls)
    hosts = [members for members in mro if context.resolver.is_hosts(members.cls)]
    overrides = []
    for members in mro:
        for name in () if members in hosts else members.scope.names:
            ours, theirs = (context.inference.method(among, name) for among in (mro, hosts))
            if ours and theirs and ours[0] is members:
                routines = node_routine(ours[1], None), node_routine(theirs[1], None)
                overrides.append(Override(f"{theirs[0].node.name}.{name}", *routines))
    abstract = _abstract_methods(mro) if _is_enforced(context, cls) else {}
    return SubclassInfo(overrides, sorted(abstract), exact=not _has_outside_base(context, cls))


def is_abstract(facts: SourceFacts, symbol: Target) -> bool:
    """Whether a class of the host's has abstract methods."""
    cls = facts.find(symbol).only_class()
    mro = facts.resolver.mro(cls) if cls else []
    return bool(_abstract_methods([Members(c) for c in mro if isinstance(c, Defined)]))


def _abstract_methods(mro: Sequence[Members]) -> dict[str, tuple[Members, Function]]:
    found, seen = {}, set[str]()
    for members in mro:
        for name in members.scope.names.keys() - seen:
            if (method := members.method(name)) and "abstractmethod" in decorators(method):
                found[name] = members, method
        seen |= members.scope.names.keys()
    return dict(sorted(found.items()))


def _is_enforced(context: AuditContext, cls: Defined) -> bool:
    for base in context.resolver.mro(cls):
        if isinstance(base, Outside) and base.name.endswith((".ABC", ".Protocol")):
            return True
        if is_class(base) and any(
            "ABC" in last_name(keyword.value) for keyword in getattr(base.node, "keywords", ())
        ):
            return True
    return False


def _has_outside_base(context: AuditContext, cls: Defined) -> bool:
    """Whether an unreadable base comes before a host class, and so may implement its methods."""
    mro = context.resolver.mro(cls)
    last = max((i for i, base in enumerate(mro) if context.resolver.is_hosts(base)), default=0)
    return any(isinstance(base, Outside) and not base.standard_class() for base in mro[:last])
