"""What one release shows of one use, and what follows when several are laid side by side.

Source often leaves a doubt: a base class outside the host may supply a member, or a decorator
may take an argument. If another release has no such problem, the host has changed, and that
settles it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.symbols.lookups import Defined


class Problem(NamedTuple):
    message: str
    is_certain: bool = False
    is_telling: bool = True
    """It becomes certain if another release is without it."""

    is_silent: bool = False
    """Unless it becomes certain it is no doubt either, but the way things usually are."""

    needs_older: bool = False
    """Only an older release can tell, since a plugin may be ahead of its host."""


class Sighting(NamedTuple):
    target: Target
    problems: Mapping[str, Problem] = MappingProxyType({})
    """By a key that is the same for the same problem in every release."""

    body: str = ""
    """The host's function that the use overrides."""


class Conclusion(NamedTuple):
    target: Target
    certain: dict[str, str]
    doubts: list[str]
    body: str

    @property
    def message(self) -> str:
        """What is certain, or else in doubt, with each subject said once."""
        clauses: dict[str, list[str]] = {}
        for text in self.certain.values() or self.doubts:
            subject, colon, clause = text.partition(": ")
            clauses.setdefault(subject + colon, []).append(clause)
        return "; ".join(subject + ", and ".join(own) for subject, own in clauses.items())


def conclude(sightings: Sequence[Sighting | None]) -> Iterator[Conclusion | None]:
    """For each release, oldest first. ``None`` is for a use that does not reach the host there."""
    for index, sighting in enumerate(sightings):
        if sighting is None:
            yield None
            continue
        certain, doubts, is_silent = {}, [], False
        for key, problem in sighting.problems.items():
            others = sightings[:index] if problem.needs_older else sightings
            is_told = any(other and _is_without(other, key) for other in others)
            if problem.is_certain or (problem.is_telling and is_told):
                certain[key] = problem.message
            elif problem.is_silent and not is_told:
                is_silent = True
            else:
                doubts.append(problem.message)
        is_shown = certain or doubts or not is_silent or sighting.body
        yield Conclusion(sighting.target, certain, doubts, sighting.body) if is_shown else None


def _is_without(sighting: Sighting, key: str) -> bool:
    # A release that lacks the method altogether says nothing of its parameters.
    return key not in sighting.problems and not any(
        problem.needs_older and other == "gone" for other, problem in sighting.problems.items()
    )


def symbol_of(thing: Defined, *path: str) -> Target:
    return Target(thing.module.name, (getattr(thing.node, "name", ""), *path))
