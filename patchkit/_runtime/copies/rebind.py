"""Rebinds the copies that ``from module import name`` made, in one pass for all changed slots."""

from __future__ import annotations

import copyreg
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

from patchkit._errors import Contained, Refusal
from patchkit._runtime.attributes.access import Place, is_class, is_module
from patchkit._runtime.copies import pydantic_models
from patchkit._runtime.copies.pydantic_models import classes_in
from patchkit._runtime.imports.inspection import import_locks, namespace_of
from patchkit._runtime.undo.journal import JOURNAL, Slot
from patchkit._runtime.undo.layers import Layer
from patchkit._runtime.undo.replacements import Replacement


def rebind_copies(is_fresh: Callable[[str], bool]) -> None:
    """Bring the copies of every changed slot up to date. Leftovers become the layers' warnings."""
    JOURNAL.replacements.forget_modules()
    # A pass may change further slots, whose originals were copies.
    while JOURNAL.dirty:
        outdated = {slot: list(slot.outdated) for slot in JOURNAL.dirty}
        for layer, warning in _Pass(outdated, is_fresh).run():
            if warning not in layer.warnings:
                layer.warnings.append(warning)
        # Forget the old values last, so that the next pass redoes what an interrupt cut short.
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
        applied = [
            slot
            for slot, values in self._outdated.items()
            if values[0] is slot.original is not slot.shared
        ]
        with Contained():
            return describe_leftovers(applied, self._modules)
        return []

    def _schedule_models(self) -> None:
        for slot, values in self._outdated.items():
            for value in values:
                if value is not slot.shared and is_class(value) and is_class(slot.shared):
                    replacement = value if slot.shared is slot.original else slot.shared
                    warnings = slot.layers[0].warnings if slot.layers else []
                    pydantic_models.schedule(
                        pydantic_models.Swap(value, slot.shared, replacement, warnings)
                    )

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
        """Where a copy has a patch of its own, put the new value beneath that patch."""
        for slot, values in self._outdated.items():
            for value in values:
                for other in list(JOURNAL.by_original[value]):
                    spreads = value is slot.original and other.shared is not value
                    if other is slot or value is slot.shared or spreads:
                        continue
                    if JOURNAL.copied_from(other.place, value, [slot]):
                        slot.copies.add((id(namespace_of(other.place.owner)), other.place.name))
                        # A hook that cannot wrap the new value goes on wrapping the old one.
                        with suppress(Refusal):
                            JOURNAL.rebase(other, slot.shared)


def _first_possible_holder(
    slots: list[Slot], names: list[str], is_fresh: Callable[[str], bool]
) -> int:
    """The index in ``names`` of the first module that may hold a copy.

    What a module has only just defined can be known only to the modules that it imported.
    """
    homes = set()
    for slot in slots:
        home = namespace_of(slot.place.owner).get("__name__", "")
        first = slot.outdated[0]
        is_new = first is slot.original and getattr(first, "__module__", None) == home
        if not (is_new and is_fresh(home)) or slot.has_stale_copies:
            return 0
        homes.add(home)
    return min(map(names.index, homes))


_CONTAINERS = (dict, list, tuple, set, frozenset)
_HOLDERS = (*_CONTAINERS, partial, type)
_MOST_NAMED = 5


def describe_leftovers(
    slots: list[Slot], modules: Mapping[str, ModuleType]
) -> list[tuple[Layer, str]]:
    """A warning for each slot whose original lives on in a container or as a base class."""
    packages = {slot.place.owner.__name__.partition(".")[0] for slot in slots}
    # Classes are looked up by identity all over; registries of functions are mostly the host's own.
    if not any(is_class(slot.original) for slot in slots):
        modules = {name: m for name, m in modules.items() if name.partition(".")[0] in packages}
    holders = _holders({id(slot.original) for slot in slots}, modules)

    warnings = []
    for slot in slots:
        if found := [*holders[id(slot.original)], *_subclasses(slot)]:
            layer = next(layer for layer in slot.layers if layer.aliases)
            more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
            listed = ", ".join(found[:_MOST_NAMED]) + more
            warnings.append((layer, f"the original {slot.place.name} is still {listed}"))
    return warnings


def _holders(wanted: set[int], modules: Mapping[str, ModuleType]) -> defaultdict[int, list[str]]:
    holders = defaultdict(list)
    seen = {id(copyreg.dispatch_table)}
    for module_name, module in modules.items():
        for name, value in list(namespace_of(module).items()):
            if id(value) not in seen and issubclass(type(value), _HOLDERS):
                seen.add(id(value))
                for role, items in _contents(value):
                    for identity in wanted.intersection(map(id, items)):
                        holders[identity].append(f"{role} of {module_name}:{name}")
    return holders


def _contents(container: Any) -> list[tuple[str, Any]]:
    """A container's contents by role, read without running a subclass's overrides."""
    if is_class(container):
        return _fields(container)
    if isinstance(container, partial):
        return [("the function", [container.func])]
    if isinstance(container, dict):
        return [("a key", dict.keys(container)), ("a value", dict.values(container))]
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    return [("an item", base.__iter__(container))]


def _fields(cls: type) -> list[tuple[str, Any]]:
    """A record's default factories and field types. ``pydantic_models`` handles pydantic models."""
    namespace = vars(cls)
    if "__dataclass_fields__" in namespace:
        fields = namespace["__dataclass_fields__"].values()
        found: list[tuple[str, Any]] = [("a default", [f.default_factory for f in fields])]
        types = [f.type for f in fields] if "__pydantic_validator__" in namespace else []
    elif "__struct_fields__" in namespace:
        found, types = [], list(getattr(cls, "__annotations__", {}).values())
    else:
        return []
    return [*found, ("the type of a field", [part for t in types for part in classes_in(t)])]


def _subclasses(slot: Slot) -> Iterator[str]:
    if not is_class(slot.original):
        return
    values = [layer.value for layer in slot.layers]
    ours = set(chain.from_iterable(value.__mro__ for value in values if is_class(value)))
    subclass: type
    for subclass in type.__subclasses__(slot.original):
        if subclass not in ours:
            yield f"the base of {subclass.__module__}:{subclass.__qualname__}"
