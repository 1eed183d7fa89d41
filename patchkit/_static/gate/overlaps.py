"""Patches of one set that would get in each other's way inside a body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Patch, Phase


class Claim(NamedTuple):
    """What a patch takes of the function that starts at a file's line."""

    function: tuple[str, int]
    placed: Placed | None
    """``None`` where it replaces the function."""


def overlaps(patch: Patch, claims: Mapping[Patch, Sequence[Claim]], host: str) -> Iterator[Finding]:
    """``claims`` holds the patches that apply to the release, in landing order."""
    # A stable sort, since a worker applies the global phase first.
    order = sorted(claims, key=lambda other: other.phase == Phase.WORKER)
    for mine in claims.get(patch, ()):
        for other in order:
            is_earlier = order.index(other) < order.index(patch)
            for theirs in claims[other] if other is not patch else ():
                if problem := _clash(mine, theirs, is_earlier):
                    certain = None in (patch.guard, other.guard) or patch.guard == other.guard
                    unless = "" if certain else ", unless their guards keep the two apart"
                    message = f"{other.id} {problem} in {host}{unless}"
                    yield Finding(Kind.MISSING_SITE, message, certain, waivable=not certain)


def _clash(mine: Claim, theirs: Claim, is_earlier: bool) -> str | None:
    if mine.placed is None or theirs.function != mine.function:
        return None
    if theirs.placed is None:
        return "replaces the function whose body it changes"
    site = mine.placed.clash(theirs.placed) if is_earlier else None
    return f"changes the same code first, on line {site.line}" if site else None
