"""Runs every rule on a plugin's uses, under one release after another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from patchkit._static.parsing.syntax import walking
from patchkit._static.plugin.reach import Error, Exposure, Reach
from patchkit._static.plugin.sites import Unit, Use
from patchkit._static.uses.attributes import AttributeRule
from patchkit._static.uses.calls import CallRule
from patchkit._static.uses.context import AuditContext
from patchkit._static.uses.copies import CopyRule
from patchkit._static.uses.overrides import OverrideRule
from patchkit._static.uses.results import ResultRule
from patchkit._static.uses.rules import CheckResult, Conclusion, Rule, conclude
from patchkit._static.uses.subclasses import AbstractRule

RULES = (OverrideRule, AbstractRule, CallRule, AttributeRule, ResultRule, CopyRule)


class Exposed(NamedTuple):
    """A conclusion, and what a fault there would do."""

    conclusion: Conclusion | None
    exposure: Exposure
    error: Error


class UseCollector:
    """The rules' results for one plugin, by use and release."""

    def __init__(self, releases: int) -> None:
        self._releases = releases
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in (cls() for cls in RULES):
            for form in rule.forms:
                self._rules[form].append(rule)
        self._seen: dict[tuple[Rule, Use], dict[int, tuple[CheckResult, Exposure, Error]]] = {}

    def check(
        self,
        column: int,
        context: AuditContext,
        reach: Reach,
        at: Callable[[Unit, Error], Exposure | None],
    ) -> set[Error]:
        """Check one release, and return what its problems raise.

        ``at`` gives a unit's exposure, or ``None`` to leave the unit out.
        """
        at, errors = cache(at), set[Error]()
        for scan in context.scans:
            with walking(scan.module.path):
                for use in scan.uses:
                    for rule in self._rules[use.how] if at(use.unit, None) is not None else ():
                        if result := rule.check(context, use):
                            raises = all(problem.raises for problem in result.problems.values())
                            error = rule.error if raises else None
                            name = result.target.name if result.problems else ""
                            own = reach.of_guards(use.module, use.guards, error, name)
                            exposure = min(at(use.unit, error) or Exposure.NEVER_RUNS, own)
                            self._seen.setdefault((rule, use), {})[column] = result, exposure, error
                            errors.update([error] if result.problems else [])
        return errors

    def results(self) -> Iterator[tuple[Rule, Use, list[Exposed]]]:
        """The uses that reach the host in any release, each with a result for every release."""
        for (rule, use), seen in self._seen.items():
            columns = [
                seen.get(n, (None, Exposure.NEVER_RUNS, None)) for n in range(self._releases)
            ]
            conclusions = list(conclude([column[0] for column in columns]))
            if any(conclusions):
                pairs = zip(conclusions, columns, strict=True)
                yield rule, use, [Exposed(found, *column[1:]) for found, column in pairs]
