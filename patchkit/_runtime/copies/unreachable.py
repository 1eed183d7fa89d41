"""Finds what still holds an original after its names have been rebound."""

from __future__ import annotations

import copyreg
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

from patchkit._runtime.attributes.access import is_class
from patchkit._runtime.copies.models import classes_in
from patchkit._runtime.imports.inspection import namespace_of
from patchkit._runtime.undo.journal import Slot
from patchkit._runtime.undo.stacking import Layer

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
    """Iterators that bypass whatever a subclass has overridden."""
    if is_class(container):
        return _fields(container)
    if isinstance(container, partial):
        return [("the function", [container.func])]
    if isinstance(container, dict):
        return [("a key", dict.keys(container)), ("a value", dict.values(container))]
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    return [("an item", base.__iter__(container))]


def _fields(cls: type) -> list[tuple[str, Any]]:
    """What a record builds its fields from. ``models`` has seen to those of pydantic's models."""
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
