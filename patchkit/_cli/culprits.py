"""The search behind ``patchkit bisect``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

Trial = Callable[[frozenset[str]], bool]
"""Whether the command fails with just these patches on."""


def with_needs(ids: Iterable[str], needs: Mapping[str, Sequence[str]]) -> frozenset[str]:
    """The patches, and every other that must be on for them to land."""
    found, queue = set(), list(ids)
    for id in queue:
        if id not in found:
            found.add(id)
            queue += needs.get(id, ())
    return frozenset(found)


def smallest_failing(
    suspects: Sequence[str], needs: Mapping[str, Sequence[str]], fails: Trial
) -> frozenset[str]:
    """The smallest set that fails, given that all suspects together do and none at all does not.

    ``suspects`` are in landing order. Every set that is tried holds what its members need.
    """
    best = with_needs(suspects, needs)
    explored = set()
    queue = [tuple(suspects)]
    for pool in queue:
        if pool in explored or not fails(with_needs(pool, needs)):
            continue
        explored.add(pool)
        found = _minimal(pool, needs, fails)
        best = min(best, found, key=len)
        if len(best) == 1:
            break
        # Another, smaller cause would have to do without one of these.
        for id in sorted(found):
            queue.append(tuple(p for p in pool if id not in with_needs([p], needs)))
    return best


def _minimal(
    pool: Sequence[str], needs: Mapping[str, Sequence[str]], fails: Trial
) -> frozenset[str]:
    """Bisect for the last patch that the failure needs, keep it, and repeat on those before it."""
    kept: frozenset[str] = frozenset()
    while pool and not fails(kept):
        passing, failing = 0, len(pool)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if fails(with_needs([*kept, *pool[:middle]], needs)):
                failing = middle
            else:
                passing = middle
        kept, pool = with_needs([*kept, pool[passing]], needs), pool[:passing]
    return kept
