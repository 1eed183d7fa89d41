"""The patches that one project makes to one host."""

from __future__ import annotations

import heapq
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from patchkit._declare.patch import NAME, Patch, Phase
from patchkit._declare.target import is_dotted_name
from patchkit._errors import DeclarationError
from patchkit._suggest import did_you_mean


@dataclass(frozen=True, kw_only=True, eq=False)
class PatchSet:
    """Patches that share a host, validated as a whole."""

    name: str
    host: str
    """The distribution whose version the patches' ranges are compared with."""

    patches: Sequence[Patch]
    lock: str | os.PathLike[str] | None = None
    """The file that records the upstream bodies which were reviewed."""

    version_variable: str | None = None
    """An environment variable that states the host's version, below ``PATCHKIT_HOST_VERSION``."""

    preload: Sequence[str] = ()
    """Modules that ``patchkit verify`` imports once, before it forks the probes' processes."""

    ordered: tuple[Patch, ...] = field(init=False, repr=False)
    """The patches in order of application."""

    _by_id: dict[str, Patch] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_fields()
        object.__setattr__(self, "patches", tuple(self.patches))
        object.__setattr__(self, "_by_id", self._index())
        self._check_relations()
        object.__setattr__(self, "ordered", application_order(self.patches))
        reject_deadlocked_groups(self.patches)

    @property
    def lock_path(self) -> Path | None:
        return None if self.lock is None else Path(self.lock)

    def __iter__(self) -> Iterator[Patch]:
        return iter(self.patches)

    def __len__(self) -> int:
        return len(self.patches)

    def __contains__(self, id: object) -> bool:
        return id in self._by_id

    def __getitem__(self, id: str) -> Patch:
        if id not in self._by_id:
            raise KeyError(f"set {self.name} has no patch {id}{did_you_mean(id, self._by_id)}")
        return self._by_id[id]

    def _reject(self, problem: str) -> NoReturn:
        raise DeclarationError(f"patch set {self.name!r}: {problem}")

    def _check_fields(self) -> None:
        for name in ("name", "host"):
            value = getattr(self, name)
            if not (isinstance(value, str) and NAME.fullmatch(value)):
                self._reject(f"{name} must be made of letters, digits and '._-', not {value!r}")
        if not isinstance(self.patches, Iterable):
            self._reject(f"patches must be a list of Patch objects, not {self.patches!r}")
        if not isinstance(self.lock, str | os.PathLike | None):
            self._reject(f"lock must be a path, not {self.lock!r}")
        is_list = isinstance(self.preload, list | tuple)
        if not (is_list and all(isinstance(m, str) and is_dotted_name(m) for m in self.preload)):
            self._reject(f"preload must be a list of modules' names, not {self.preload!r}")
        if not isinstance(self.version_variable, str | None):
            self._reject(f"version_variable must be a string, not {self.version_variable!r}")

    def _index(self) -> dict[str, Patch]:
        seen = set()
        for patch in self.patches:
            if not isinstance(patch, Patch):
                self._reject(f"patches must hold Patch objects, not {patch!r}")
            # The environment names patches in any letter case.
            if patch.id.lower() in seen:
                self._reject(f"patches holds the id {patch.id!r} twice")
            seen.add(patch.id.lower())
        return {patch.id: patch for patch in self.patches}

    def _check_relations(self) -> None:
        group_phases: dict[str, Phase | str] = {}
        for patch in self.patches:
            for name in ("after", "requires"):
                for other in getattr(patch, name):
                    if other not in self:
                        hint = did_you_mean(other, self._by_id)
                        self._reject(f"{name} of {patch.id!r} names no patch: {other!r}{hint}")
            if patch.group and group_phases.setdefault(patch.group, patch.phase) != patch.phase:
                self._reject(
                    f"group {patch.group!r} spans two phases, so it cannot be applied as one"
                )


def application_order(patches: Sequence[Patch]) -> tuple[Patch, ...]:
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
    """Raise ``DeclarationError`` if ``requires`` and groups form a cycle.

    A group waits for all that its members require, which must not in turn wait for the group.
    """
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
    """For each patch, the patches that add or replace an owner of its target, such as its class."""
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
