"""The order in which patches land."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from patchkit._declare.patch import Patch
from patchkit._errors import DeclarationError


def landing_order(patches: Sequence[Patch]) -> tuple[Patch, ...]:
    """Sort by ``after`` and ``requires``, then by declaration; a class precedes its members.

    Wraps end up above replacements whatever the order, because a slot is rebuilt from its layers.
    """
    position = {patch.id: index for index, patch in enumerate(patches)}
    declared = [{position[other] for other in (*p.after, *p.requires)} for p in patches]
    implied = _owners(patches)
    order = _sort([mine | owners for mine, owners in zip(declared, implied, strict=True)])
    if len(order) < len(patches):
        stuck = sorted(set(range(len(patches))) - set(order))
        raise DeclarationError(
            "after and requires form a cycle (a class also comes before its members) "
            f"that holds up {', '.join(patches[index].id for index in stuck)}"
        )
    return tuple(patches[index] for index in order)


def reject_deadlocked_groups(patches: Sequence[Patch]) -> None:
    """A group waits for all that its members require, which must not in turn wait for the group."""
    leaders: dict[str, int] = {}
    unit = {
        patch.id: leaders.setdefault(patch.group, index) if patch.group else index
        for index, patch in enumerate(patches)
    }
    awaited: list[set[int]] = [set() for _ in patches]
    for patch in patches:
        awaited[unit[patch.id]] |= {unit[other] for other in patch.requires} - {unit[patch.id]}
    free = set(_sort(awaited))
    if stuck := [patch.id for patch in patches if unit[patch.id] not in free]:
        raise DeclarationError(f"requires and group form a cycle that holds up {', '.join(stuck)}")


def _owners(patches: Sequence[Patch]) -> list[set[int]]:
    """For each patch, those that put in place something that its target lies inside."""
    providers = defaultdict(list)
    for index, patch in enumerate(patches):
        for target in patch.targets:
            if not target.is_entry and patch.change.supplies_target:
                providers[target.module, target.path].append(index)
    return [
        {
            provider
            for target in patch.targets
            if not target.is_module
            for depth in range(len(target.owner_path) + 1)
            for provider in providers.get((target.module, target.path[:depth]), ())
            if provider != index
        }
        for index, patch in enumerate(patches)
    ]


def _sort(predecessors: list[set[int]]) -> list[int]:
    """A topological order that always takes the lowest free index. Cycles are left out."""
    followers = defaultdict(list)
    for index, earlier in enumerate(predecessors):
        for other in earlier:
            followers[other].append(index)
    waiting = [len(earlier) for earlier in predecessors]
    free = [index for index, count in enumerate(waiting) if not count]
    order = []
    while free:
        order.append(heapq.heappop(free))
        for follower in followers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(free, follower)
    return order
