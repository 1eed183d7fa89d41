"""Patches of one set that would get in each other's way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from patchkit._checks.bodies.judging import HostBody, joint_problem
from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.findings import Finding, Kind, Several
from patchkit._declare import Patch, Phase, Target
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined


class Claim(NamedTuple):
    """What a patch takes of a place."""

    place: tuple[str, int] | Target
    """The function that starts at a file's line, or a slot."""

    placed: Placed | None
    """``None`` where it replaces what is there."""

    body: HostBody | None = None
    takes_slot: bool = True
    """False where it only counts on the slot being there."""


def slot_of(facts: SourceFacts, patch: Patch, target: Target) -> Target:
    """The canonical target for all paths to an attribute, or to a function with rebound copies."""
    depth = max(len(target.path) - (not target.is_entry), int(patch.aliases))
    things = facts.resolver.lookup(target.module, target.path[:depth]).things
    if len(things) == 1 and isinstance(home := things[0], Defined) and hasattr(home.node, "name"):
        is_global = home.node in home.module.node.body
        path = (home.node.name, *target.path[depth:])
        return Target(home.module.name, path, target.key) if is_global else target
    return target


def overlaps(claims: Mapping[Patch, Sequence[Claim]], host: str) -> dict[Patch, list[Finding]]:
    """The findings on patches that get in each other's way.

    ``claims`` holds the patches that would each apply to the release, in the set's order.
    """
    # Global patches go first, as in a worker. The sort is stable, so the set's order holds.
    order = sorted(claims, key=lambda other: other.phase == Phase.WORKER)
    by_place: defaultdict[object, list[tuple[Patch, Claim]]] = defaultdict(list)
    for patch in order:
        for claim in claims[patch]:
            by_place[claim.place] += [(patch, claim)] if claim.takes_slot else []
    found: dict[Patch, list[Finding]] = {}
    for patch in order:
        failed = {other for other, findings in found.items() if any(f.certain for f in findings)}
        findings: list[Finding] = []
        for mine in claims[patch]:
            if not mine.takes_slot:
                findings += _in_a_replaced_class(mine.place, by_place, host)
                continue
            rivals = [(p, c) for p, c in by_place[mine.place] if p is not patch and p not in failed]
            clashes = list(_clashes(patch, mine, rivals, found.keys(), host))
            earlier = {p: c.placed for p, c in rivals if p in found and c.placed}
            findings += clashes or _together(patch, mine, earlier, host)
        found[patch] = findings
    return found


def _clashes(
    patch: Patch,
    mine: Claim,
    rivals: Sequence[tuple[Patch, Claim]],
    earlier: Collection[Patch],
    host: str,
) -> Iterator[Finding]:
    for other, theirs in rivals:
        is_repeat = patch.change.adds_module and patch.change == other.change
        if not is_repeat and (problem := _clash(mine, theirs, other in earlier)):
            kind = Kind.MISSING_SITE if mine.placed else Kind.REFUSED
            finding = Finding(
                kind, "{subject} {found} in {host}", other.id, found=problem, host=host
            )
            yield _unless_guarded(finding, patch, [other])


def _together(
    patch: Patch, mine: Claim, earlier: Mapping[Patch, Placed], host: str
) -> Iterator[Finding]:
    if mine.body and mine.placed:
        rewrites = [*earlier.values(), mine.placed]
        if problem := joint_problem(mine.body, rewrites):
            ids = Several(other.id for other in earlier)
            wording = "the body cannot take it together with {subject} in {host}: {found}"
            finding = Finding(Kind.MISSING_SITE, wording, ids, found=problem, host=host)
            yield _unless_guarded(finding, patch, earlier)


def _in_a_replaced_class(
    slot: object, by_place: Mapping[object, Sequence[tuple[Patch, Claim]]], host: str
) -> Iterator[Finding]:
    """A doubt for a target inside a class that another patch replaces.

    The engine finds the replacement's member there, which the host's source does not show.
    """
    assert isinstance(slot, Target)
    for depth in range(1, len(slot.path) + slot.is_entry):
        owner = Target(slot.module, slot.path[:depth])
        for other, _ in by_place.get(owner, ()):
            wording = "{found} replaces {subject} in {host}, so only the engine can check this"
            finding = Finding(Kind.MISSING_TARGET, wording, owner, found=other.id, host=host)
            yield finding._replace(certain=False, waivable=False)


def _unless_guarded(finding: Finding, patch: Patch, others: Iterable[Patch]) -> Finding:
    certain = all(None in (patch.guard, o.guard) or patch.guard == o.guard for o in others)
    unless = "" if certain else ", unless their guards keep the two apart"
    return finding._replace(remark=unless, certain=certain, waivable=not certain)


def _clash(mine: Claim, theirs: Claim, is_earlier: bool) -> str | None:
    if isinstance(mine.place, Target):
        return f"takes the place of {mine.place} first" if is_earlier else None
    if mine.placed is None:
        return None
    if theirs.placed is None:
        return "replaces the function whose body it changes"
    site = mine.placed.clash(theirs.placed) if is_earlier else None
    return f"changes the same code first, on line {site.line}" if site else None
