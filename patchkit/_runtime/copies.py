"""Rebinds the copies that ``from module import name`` made, in one pass for all changed slots."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from patchkit._runtime.layers import Layer, Tier
from patchkit._runtime.leftovers import describe_leftovers
from patchkit._runtime.modules import import_locks, namespace_of
from patchkit._runtime.own_references import Site
from patchkit._runtime.places import Place, is_module
from patchkit._runtime.slots import JOURNAL, Slot


@dataclass
class _Replacement:
    """Where a replacement was known under its own name, before it stood in for anything."""

    value: Any
    homes: set[Site] = field(default_factory=set)
    older_modules: Collection[str] = ()
    """Modules that were not searched for homes, having finished before the target's began."""

    def is_at_home(self, module_name: str, site: Site, slot: Slot) -> bool:
        name = site[1]
        return (
            site in self.homes
            or not callable(self.value)
            or getattr(self.value, "__name__", None) == name != slot.place.name
            or module_name in self.older_modules
        )


_replacements: dict[int, _Replacement] = {}


def rebind_copies(is_fresh: Callable[[str], bool]) -> list[tuple[Layer, str]]:
    """Bring the copies of every changed slot up to date, and return the warnings that arise."""
    warnings = []
    # A pass may change further slots, whose originals were copies.
    while JOURNAL.dirty:
        slots, JOURNAL.dirty = list(JOURNAL.dirty), {}
        warnings += _Pass(slots, is_fresh).run()
    return warnings


class _Pass:
    def __init__(self, slots: list[Slot], is_fresh: Callable[[str], bool]) -> None:
        self._slots = slots
        self._leaving: defaultdict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            for value in slot.outdated:
                if value is not slot.shared:
                    self._leaving[id(value)].append(slot)

        names = list(sys.modules)
        start = _first_possible_holder(slots, names, is_fresh)
        self._modules: dict[str, Any] = {
            name: module for name in names[start:] if is_module(module := sys.modules.get(name))
        }
        self._arriving = _register_replacements(slots, names[:start])

    def run(self) -> list[tuple[Layer, str]]:
        self._rebase_other_slots()
        wanted = {*self._leaving, *self._arriving}
        visited = set()
        for module_name, module in self._modules.items():
            namespace = namespace_of(module)
            if not wanted.isdisjoint(map(id, namespace.values())) and id(module) not in visited:
                visited.add(id(module))
                for name, value in list(namespace.items()):
                    if id(value) in wanted:
                        self._visit(module_name, Place(module, name), value)
        landed = [slot for slot in self._slots if any(v is slot.original for v in slot.outdated)]
        warnings = describe_leftovers(landed, self._modules)
        for slot in self._slots:
            for value in slot.outdated:
                if not JOURNAL.by_shared[value]:
                    _replacements.pop(id(value), None)
            slot.outdated.clear()
        return warnings

    def _visit(self, module_name: str, place: Place, value: object) -> None:
        if JOURNAL.current(place):
            return
        namespace = namespace_of(place.owner)
        site = id(namespace), place.name
        if slot := self._source(module_name, site, value):
            spared = any(site in layer.own_references for layer in slot.layers if layer.aliases)
            namespace[place.name] = slot.original if spared else slot.shared
            slot.copies.add(site)
        elif id(value) in self._arriving:
            self._arriving[id(value)].homes.add(site)

    def _rebase_other_slots(self) -> None:
        for slot in self._slots:
            for value in list(slot.outdated):
                for other in list(JOURNAL.by_original[value]):
                    module = other.place.owner
                    site = id(namespace_of(module)), other.place.name
                    is_local = not any(layer.aliases for layer in other.layers)
                    if is_local and self._source(module.__name__, site, value) is slot is not other:
                        slot.copies.add(site)
                        JOURNAL.rebase(other, slot.shared)

    def _source(self, module_name: str, site: Site, value: object) -> Slot | None:
        """The changed slot that a global was copied from, if it is a copy at all."""
        slots = self._leaving.get(id(value), [])
        replacement = _replacements.get(id(value))
        for slot in slots:
            if site in slot.copies:
                return slot
        for slot in slots:
            if replacement is None or value is slot.original:
                return slot
            # One replacement may stand in several slots; then only the name tells them apart.
            is_unambiguous = len(slots) == 1 and not JOURNAL.by_shared[value]
            if is_unambiguous or site[1] == slot.place.name:
                return None if replacement.is_at_home(module_name, site, slot) else slot
        return None


def _first_possible_holder(
    slots: list[Slot], names: list[str], is_fresh: Callable[[str], bool]
) -> int:
    """What a module has only just defined can be known only to the modules that it imported."""
    homes = set()
    for slot in slots:
        home = slot.place.owner.__name__
        is_new = slot.outdated[0] is slot.original
        if not (is_new and is_fresh(home) and getattr(slot.original, "__module__", None) == home):
            return 0
        homes.add(home)
    return min(map(names.index, homes))


def _register_replacements(slots: list[Slot], unsearched: list[str]) -> dict[int, _Replacement]:
    arriving: dict[int, _Replacement] = {}
    older: set[str] | None = None
    for slot in slots:
        tiers = {layer.tier for layer in slot.layers if layer.aliases}
        if tiers == {Tier.REPLACE} and id(slot.shared) not in _replacements:
            if older is None:
                older = set(unsearched).difference(import_locks())
            replacement = _Replacement(slot.shared, older_modules=older)
            _replacements[id(slot.shared)] = arriving[id(slot.shared)] = replacement
    return arriving
