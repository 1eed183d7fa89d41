"""Runs the rules that a change asks for, on facts from live objects or from source."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import NamedTuple

from patchkit._checks import objects, rules
from patchkit._checks.facts import ClassFacts, Routine
from patchkit._checks.findings import Finding
from patchkit._declare import Target


class ValueFacts(NamedTuple):
    """What the rules need to know of a value that a change carries."""

    routine: Routine | None
    neighbours: Iterable[CodeType]
    """The code of its module; produced on demand, and only once."""


def facts_of(value: object) -> ValueFacts:
    return ValueFacts(objects.routine_of(value), objects.module_code(value))


@dataclass
class Fit:
    """The ``Rules`` that a change is handed, for one target."""

    target: Target
    host: str
    original: Callable[[], Routine | None]
    owner: Callable[[], ClassFacts | None]
    """Both are asked for only if a rule needs them, since that may parse further files."""

    added: Collection[str]
    read: Callable[[object], ValueFacts]
    findings: list[Finding] = field(default_factory=list)

    def fit_replacement(self, value: object) -> None:
        self._fit(value, is_hook=False)

    def fit_hook(self, hook: object) -> None:
        self._fit(hook, is_hook=True)

    def _fit(self, value: object, *, is_hook: bool) -> None:
        routine, neighbours = self.read(value)
        if routine is None:
            return
        candidate = rules.Candidate(
            self.target, self.host, routine, self.original(), self.owner(), is_hook
        )
        self.findings += rules.check_signature(candidate)
        self.findings += rules.check_attributes(
            candidate, self.added, cache(lambda: list(neighbours))
        )
