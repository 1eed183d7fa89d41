"""Patches of one set that would get in each other's way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Patch, Phase, Target
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined


class Claim(NamedTuple):
    """What a patch takes of a place."""

    place: tuple[str, int] | Target
    """The function that starts at a file's line, or a slot."""

    placed: Placed | None
    """``None`` where it replaces what is there."""


def slot_of(facts: SourceFacts, patch: Patch, target: Target) -> Target:
    """The same for every path to one attribute, and to a function whose copies are rebound."""
    depth = max(len(target.path) - (not target.is_entry), int(patch.aliases))
    things = facts.resolver.lookup(target.module, target.path[:depth]).things
    if len(things) == 1 and isinstance(home := things[0], Defined) and hasattr(home.node, "name"):
        is_global = home.node in home.module.node.body
        path = (home.node.name, *target.path[depth:])
        return Target(home.module.name, path, target.key) if is_global else target
    return target


def overlaps(patch: Patch, claims: Mapping[Patch, Sequence[Claim]], host: str) -> Iterator[Finding]:
    """``claims`` holds the patches that apply to the release, in landing order."""
    # A stable sort, since a worker applies the global phase first.
    order = sorted(claims, key=lambda other: other.phase == Phase.WORKER)
    for mine in claims.get(patch, ()):
        for other in order:
            for theirs in claims[other] if other is not patch else ():
                if theirs.place != mine.place:
                    continue
                is_earlier = order.index(other) < order.index(patch)
                is_repeat = patch.change.adds_module and patch.change == other.change
                if not is_repeat and (problem := _clash(mine, theirs, is_earlier)):
                    certain = None in (patch.guard, other.guard) or patch.guard == other.guard
                    unless = "" if certain else ", unless their guards keep the two apart"
                    kind = Kind.MISSING_SITE if mine.placed else Kind.REFUSED
                    message = f"{other.id} {problem} in {host}{unless}"
                    yield Finding(kind, message, certain, waivable=not certain)


def _clash(mine: Claim, theirs: Claim, is_earlier: bool) -> str | None:
    if isinstance(mine.place, Target):
        return f"takes the place of {mine.place} first" if is_earlier else None
    if mine.placed is None:
        return None
    if theirs.placed is None:
        return "replaces the function whose body it changes"
    site = mine.placed.clash(theirs.placed) if is_earlier else None
    return f"changes the same code first, on line {site.line}" if site else None
