"""Runs the rules that a change asks for, on facts from live objects or from source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import NamedTuple

from patchkit._checks import objects, rules
from patchkit._checks.bodies.judging import HostBody, RewriteJudge
from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.bytecode import self_use
from patchkit._checks.facts import ClassFacts, Routine
from patchkit._checks.findings import Finding
from patchkit._checks.subclasses import SubclassInfo, check_subclass
from patchkit._declare import Target
from patchkit._declare.changes.rewrite import Rewrite


class ValueFacts(NamedTuple):
    """What the rules need to know of a value that a change carries."""

    routine: Routine | None
    neighbours: Iterable[CodeType]
    """The code of its module; produced on demand, and only once."""

    subclass: SubclassInfo | None = None
    """Set only if the value is a class."""


def facts_of(value: object, host_package: str) -> ValueFacts:
    """The facts about a live value."""
    subclass = objects.subclass_info(value, host_package) if isinstance(value, type) else None
    return ValueFacts(objects.routine_of(value), objects.module_code(value), subclass)


@dataclass
class Fit:
    """Runs the rules that a change asks for on one target, and keeps the findings."""

    target: Target
    host: str
    original: Callable[[], Routine | None]
    owner: Callable[[], ClassFacts | None]
    bodies: Callable[[], Iterable[HostBody | Finding]]
    """These three are called only if a rule needs them, since that may parse further files."""

    added: Collection[str]
    read: Callable[[object], ValueFacts]
    is_abstract: Callable[[], bool]
    """Whether the original is a class that cannot be built."""

    findings: list[Finding] = field(default_factory=list)
    rewrites: list[tuple[HostBody, Placed]] = field(default_factory=list)
    keys: Sequence[str] = ()
    """The keys to be added, where the target is a mapping."""
    is_hook: bool = False
    is_routine: bool = False
    """These describe the value that goes in the target's place."""

    def fit_replacement(self, value: object) -> None:
        self._fit(value, is_hook=False)

    def fit_hook(self, hook: object) -> None:
        self._fit(hook, is_hook=True)

    def fit_entries(self, keys: Sequence[str]) -> None:
        self.keys = keys

    def fit_rewrite(self, rewrite: Rewrite) -> None:
        for body in self.bodies():
            if isinstance(body, Finding):
                self.findings.append(body)
                continue
            judge = RewriteJudge(body, rewrite, self.target.qualname, self.host)
            self.findings += judge.findings(lambda value: self.read(value).routine)
            self.rewrites.append((body, judge.placed))
            if judge.code and not rewrite.hook:
                self._fit_new_reads(body.definition.code, judge.code, rewrite)

    def _fit_new_reads(self, before: CodeType, after: CodeType, rewrite: Rewrite) -> None:
        """Check the attributes that the edit reads from ``self`` and the original does not."""
        nodes = (node for top in rewrite.new for node in ast.walk(top))
        owners = {
            getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)
        }
        if owners.isdisjoint(before.co_varnames[:1]):
            return  # disassembling a long function takes longer than editing it
        known = self_use(before).needs
        if set(self_use(after).needs) <= set(known):
            return
        routine = Routine("function", None, code=after)
        edit = rules.Candidate(self.target, self.host, routine, self.original(), self.owner())
        values = rewrite.names.values()
        neighbours = cache(lambda: [code for v in values for code in self.read(v).neighbours])
        self.findings += rules.check_attributes(edit, self.added, neighbours, "the edit", known)

    def _fit(self, value: object, *, is_hook: bool) -> None:
        routine, neighbours, subclass = self.read(value)
        self.is_hook, self.is_routine = is_hook, routine is not None
        if routine is None:
            return
        if subclass and not is_hook:
            self.findings += check_subclass(subclass, self.host, self.is_abstract)
        candidate = rules.Candidate(
            self.target, self.host, routine, self.original(), self.owner(), is_hook
        )
        self.findings += rules.check_signature(candidate)
        self.findings += rules.check_attributes(
            candidate, self.added, cache(lambda: list(neighbours)), candidate.subject
        )
