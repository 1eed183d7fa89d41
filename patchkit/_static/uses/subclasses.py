"""A subclass as a whole: its base must be a class, and it must have each abstract method."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from patchkit._checks.heirs import Heir, Override
from patchkit._declare import Target
from patchkit._static.inference.members import Members, decorators
from patchkit._static.inference.values import ANYTHING, is_class, is_function
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.uses.scene import Scene
from patchkit._static.uses.sightings import Problem, Sighting, symbol_of


def look_at_base(scene: Scene, use: Use) -> Sighting | None:
    assert isinstance(use.node, ast.expr)
    values = [value for value in scene.values(use, use.node) if value != ANYTHING]
    first = values[0] if values else None
    if not isinstance(first, Defined) or not scene.resolver.is_hosts(first):
        return None
    if not all(map(is_function, values)):
        return Sighting(symbol_of(first))
    message = f"{symbol_of(first)} is a function in {scene.label}, so it cannot be a base class"
    return Sighting(symbol_of(first), {"base": Problem(message, is_certain=True)})


def look_at_class(scene: Scene, use: Use) -> Sighting | None:
    cls = Defined(scene.module(use), use.node)
    lineage = scene.inference.lineage(cls)
    hosts = [members for members in lineage if scene.resolver.is_hosts(members.cls)]
    own = lineage[0]
    if not hosts or _abstract_methods([own]) or any(last_name(b) == "ABC" for b in own.node.bases):
        return None
    name = own.node.name
    is_built = scene.calls(name) or scene.hands_over(name)
    if scene.heirs(cls) and not is_built:
        return None
    is_enforced, may_be_supplied = _is_enforced(scene, cls), _has_outside_base(scene, cls)
    problems: dict[str, Problem] = {}
    target = symbol_of(hosts[0].cls)
    for method, (owner, node) in _abstract_methods(lineage).items():
        raises = any(isinstance(line, ast.Raise) for line in node.body)
        if scene.resolver.is_hosts(owner.cls) and (is_enforced or raises):
            target = target if problems else symbol_of(owner.cls, method)
            on_instances = not {"staticmethod", "classmethod"} & decorators(node)
            is_certain = is_enforced and not may_be_supplied and (on_instances or scene.calls(name))
            message = (
                f"{name} lacks {method}, which is abstract in {owner.node.name} in {scene.label}"
            )
            problems[method] = Problem(message, is_certain, is_silent=not is_enforced)
    return Sighting(target, problems)


def heir_of(scene: Scene, cls: Defined) -> Heir:
    """What the engine would see of a class that a patch installs."""
    lineage = scene.inference.lineage(cls)
    hosts = [members for members in lineage if scene.resolver.is_hosts(members.cls)]
    overrides = []
    for members in lineage:
        for name in () if members in hosts else members.scope.names:
            ours, theirs = (scene.inference.method(among, name) for among in (lineage, hosts))
            if ours and theirs and ours[0] is members:
                routines = node_routine(ours[1], None), node_routine(theirs[1], None)
                overrides.append(Override(f"{theirs[0].node.name}.{name}", *routines))
    abstract = _abstract_methods(lineage) if _is_enforced(scene, cls) else {}
    return Heir(overrides, sorted(abstract), exact=not _has_outside_base(scene, cls))


def is_abstract(facts: SourceFacts, symbol: Target) -> bool:
    cls = facts.find(symbol).only_class()
    lineage = facts.resolver.lineage(cls) if cls else []
    return bool(_abstract_methods([Members(c) for c in lineage if isinstance(c, Defined)]))


def _abstract_methods(lineage: Sequence[Members]) -> dict[str, tuple[Members, Function]]:
    found, seen = {}, set[str]()
    for members in lineage:
        for name in members.scope.names.keys() - seen:
            if (method := members.method(name)) and "abstractmethod" in decorators(method):
                found[name] = members, method
        seen |= members.scope.names.keys()
    return dict(sorted(found.items()))


def _is_enforced(scene: Scene, cls: Defined) -> bool:
    for base in scene.resolver.lineage(cls):
        if isinstance(base, Outside) and base.name.endswith((".ABC", ".Protocol")):
            return True
        if is_class(base) and any(
            "ABC" in last_name(keyword.value) for keyword in getattr(base.node, "keywords", ())
        ):
            return True
    return False


def _has_outside_base(scene: Scene, cls: Defined) -> bool:
    """One that comes before a class of the host's, and so might implement its methods."""
    lineage = scene.resolver.lineage(cls)
    last = max((i for i, base in enumerate(lineage) if scene.resolver.is_hosts(base)), default=0)
    return any(isinstance(base, Outside) and not base.standard_class() for base in lineage[:last])
