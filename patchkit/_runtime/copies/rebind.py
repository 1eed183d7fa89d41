"""Rebinds the copies that ``from module import name`` made, in one pass for all changed slots."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from patchkit._errors import Contained, Refusal
from patchkit._runtime.attributes.access import Place, is_class, is_module
from patchkit._runtime.copies import models
from patchkit._runtime.copies.unreachable import describe_leftovers
from patchkit._runtime.imports.inspection import import_locks, namespace_of
from patchkit._runtime.undo.journal import JOURNAL, Slot
from patchkit._runtime.undo.replacement_names import Replacement
from patchkit._runtime.undo.stacking import Layer


def rebind_copies(is_fresh: Callable[[str], bool]) -> None:
    """Bring the copies of every changed slot up to date. Leftovers become the layers' warnings."""
    JOURNAL.replacements.forget_modules()
    # A pass may change further slots, whose originals were copies.
    while JOURNAL.dirty:
        outdated = {slot: list(slot.outdated) for slot in JOURNAL.dirty}
        for layer, warning in _Pass(outdated, is_fresh).run():
            if warning not in layer.warnings:
                layer.warnings.append(warning)
        # Only now, so that the next pass does again what an interrupt has cut short.
        for slot, values in outdated.items():
            JOURNAL.forget_outdated(slot, values)


class _Pass:
    def __init__(self, outdated: dict[Slot, list[Any]], is_fresh: Callable[[str], bool]) -> None:
        names = list(sys.modules)
        start = _first_possible_holder(list(outdated), names, is_fresh)
        self._unsearched = names[:start]
        self._modules: dict[str, Any] = {
            name: module for name in names[start:] if is_module(module := sys.modules.get(name))
        }
        self._outdated = outdated
        self._leaving: defaultdict[int, list[Slot]] = defaultdict(list)
        self._arriving: dict[int, Replacement] = {}
        for slot, values in self._outdated.items():
            for value in values:
                if value is not slot.shared:
                    self._leaving[id(value)].append(slot)
            replacement = JOURNAL.replacements.get(slot.shared)
            if replacement and replacement.unsearched_modules is None:
                self._arriving[id(slot.shared)] = replacement

    def run(self) -> list[tuple[Layer, str]]:
        self._rebase_other_slots()
        self._search()
        self._schedule_models()
        if self._arriving:
            # A module that is still being imported may yet take a copy.
            unsearched = set(self._unsearched).difference(import_locks())
            for replacement in self._arriving.values():
                replacement.unsearched_modules = unsearched
        landed = [
            slot
            for slot, values in self._outdated.items()
            if values[0] is slot.original is not slot.shared
        ]
        with Contained():
            return describe_leftovers(landed, self._modules)
        return []

    def _schedule_models(self) -> None:
        for slot, values in self._outdated.items():
            for value in values:
                if value is not slot.shared and is_class(value) and is_class(slot.shared):
                    replacement = value if slot.shared is slot.original else slot.shared
                    warnings = slot.layers[0].warnings if slot.layers else []
                    models.schedule(models.Swap(value, slot.shared, replacement, warnings))

    def _search(self) -> None:
        wanted = {*self._leaving, *self._arriving}
        visited = set()
        for module_name, module in self._modules.items():
            namespace = namespace_of(module)
            if not wanted.isdisjoint(map(id, namespace.values())) and id(module) not in visited:
                visited.add(id(module))
                for name, value in list(namespace.items()):
                    if id(value) in wanted:
                        self._visit(module_name, Place(module, name), value)

    def _visit(self, module_name: str, place: Place, value: object) -> None:
        if JOURNAL.current(place):
            return
        namespace = namespace_of(place.owner)
        site = id(namespace), place.name
        replacement = self._arriving.get(id(value))
        if slot := JOURNAL.copied_from(place, value, self._leaving.get(id(value), ())):
            spared = any(site in layer.own_references for layer in slot.layers if layer.aliases)
            slot.copies.add(site)
            namespace[place.name] = slot.original if spared else slot.shared
        elif replacement and module_name in replacement.earlier_modules:
            replacement.homes.add(site)

    def _rebase_other_slots(self) -> None:
        """A copy that has a patch of its own gets the new value beneath that patch."""
        for slot, values in self._outdated.items():
            for value in values:
                for other in list(JOURNAL.by_original[value]):
                    spreads = value is slot.original and other.shared is not value
                    if other is slot or value is slot.shared or spreads:
                        continue
                    if JOURNAL.copied_from(other.place, value, [slot]):
                        slot.copies.add((id(namespace_of(other.place.owner)), other.place.name))
                        # A hook that cannot go over the new value stays over the old.
                        with suppress(Refusal):
                            JOURNAL.rebase(other, slot.shared)


def _first_possible_holder(
    slots: list[Slot], names: list[str], is_fresh: Callable[[str], bool]
) -> int:
    """What a module has only just defined can be known only to the modules that it imported."""
    homes = set()
    for slot in slots:
        home = namespace_of(slot.place.owner).get("__name__", "")
        first = slot.outdated[0]
        is_new = first is slot.original and getattr(first, "__module__", None) == home
        if not (is_new and is_fresh(home)) or slot.has_stale_copies:
            return 0
        homes.add(home)
    return min(map(names.index, homes))
