"""What a rule of ``audit`` is, what it finds in one release, and how releases are compared.

Source often leaves a doubt: a base class outside the host may supply a member, or a decorator may
take an argument. If another release does not have the problem, the host has changed, and that
settles it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from patchkit._checks.findings import Finding
from patchkit._declare import Target
from patchkit._static.plugin.reach import Error
from patchkit._static.plugin.sites import Use, UseForm
from patchkit._static.uses.context import AuditContext, Declaration

GONE = "gone"
"""The key of the problem that the host no longer has the method at all."""


class Problem(NamedTuple):
    """A finding in one release, with what other releases may add to it."""

    finding: Finding
    is_proved_by_change: bool = True
    """It becomes certain if another release is without it."""
    is_common: bool = False
    """Working code often has it, so it is reported only if it is certain or releases differ."""
    needs_older: bool = False
    """Only an older release counts, since a plugin may be ahead of its host."""
    raises: bool = True
    """False where it has no effect but a wrong result, so that no ``try`` helps."""


class CheckResult(NamedTuple):
    """What a rule has found for one use in one release."""

    target: Target
    problems: Mapping[Hashable, Problem] = MappingProxyType({})
    """By a key that is the same for the same problem in every release."""
    body: str = ""
    """The host's function, where a change in it is drift."""
    declaration: Declaration | None = None


class Rule(ABC):
    """One kind of finding. ``collector.RULES`` lists them all."""

    kind: ClassVar[str]
    """Its name in reports, in ``ignore[...]`` and in ``waive``."""
    forms: ClassVar[tuple[UseForm, ...]]
    """The uses that it checks."""
    error: ClassVar[Error] = TypeError
    verb: ClassVar[str] = ""
    """What the plugin does with a function that has drifted."""

    @abstractmethod
    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        """Check one use under one release; ``None`` where it does not reach the host."""


class Conclusion(NamedTuple):
    """A result, once it has been compared with the other releases'."""

    result: CheckResult
    findings: Mapping[Hashable, Finding]
    """The certain findings, or else the doubts."""


def conclude(results: Sequence[CheckResult | None]) -> Iterator[Conclusion | None]:
    """A conclusion for each release, oldest first; ``None`` where there is nothing to report."""
    for index, result in enumerate(results):
        if result is None:
            yield None
            continue
        certain, doubts = {}, {}
        for key, problem in result.problems.items():
            others = results[:index] if problem.needs_older else results
            has_changed = any(other and _is_without(other, key) for other in others)
            if problem.finding.certain or (problem.is_proved_by_change and has_changed):
                certain[key] = problem.finding._replace(certain=True)
            elif has_changed or not problem.is_common:
                doubts[key] = problem.finding
        is_shown = certain or doubts or not result.problems or result.body
        yield Conclusion(result, certain or doubts) if is_shown else None


def _is_without(result: CheckResult, key: Hashable) -> bool:
    # A release that lacks the method altogether says nothing of its parameters.
    return key not in result.problems and GONE not in result.problems
