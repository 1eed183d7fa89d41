"""The journal: for each changed place, what was there and the layers on top of it.

A slot is always rebuilt from its original and its layers, so they can come and go in any order.
Everything here runs under the lock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

from patchkit._declare import Tier
from patchkit._errors import Refusal
from patchkit._runtime.attributes.access import ABSENT, Place, is_class, same
from patchkit._runtime.attributes.descriptors import LruCache, inner_layers, plain_new
from patchkit._runtime.imports.inspection import namespace_of
from patchkit._runtime.undo.layers import Layer
from patchkit._runtime.undo.replacements import Replacements, Site


@dataclass(eq=False)
class Slot:
    """A changed place: its original value, and the patches' layers on top of it."""

    place: Place
    base: Any
    """What the owner itself held, perhaps ``ABSENT``."""

    served: Any
    """What a module's ``__getattr__`` or an instance's class gave in its absence."""

    layers: list[Layer] = field(default_factory=list)
    installed: Any = ABSENT
    """What we put in the place."""

    shared: Any = ABSENT
    """What copies in other modules should hold: the layers without ``aliases=False``."""

    outdated: list[Any] = field(default_factory=list)
    """What those copies may hold until the next pass over the modules."""

    unshared: list[Any] = field(default_factory=list)
    """What has been installed without being shared. A later import copies that all the same."""

    copies: set[Site] = field(default_factory=set)
    has_stale_copies: bool = False
    """Other modules hold what the slot's module defined before it was reloaded."""

    @property
    def original(self) -> Any:
        if self.base is not ABSENT:
            return self.base
        return self.place.inherited() if self.place.in_class else self.served

    @property
    def is_ours(self) -> bool:
        return same(self.place.read(), self.installed)

    @property
    def has_copies(self) -> bool:
        """Whether the original is a global function or class, whose copies identity can find.

        Constants do not count, since unrelated ones that are equal may be one object.
        """
        kinds = (FunctionType, BuiltinFunctionType, LruCache)
        return self.place.in_module and (type(self.original) in kinds or is_class(self.original))

    def stack(self, layers: Iterable[Layer]) -> Any:
        value = self.original
        for layer in layers:
            value = layer.over(self.place, value)
        return value

    def shows_through(self, value: object) -> bool:
        """Whether using a value reaches our layers, if need be through someone else's wrapper."""
        chain = inner_layers(value)
        return any(
            same(link, ours)
            for top in (self.installed, self.shared)
            if top is not ABSENT
            for ours in (top, getattr(top, "__func__", top) if self.place.in_class else top)
            for link in chain
        )


class _Index:
    """Slots by the identity of a value that they keep alive."""

    def __init__(self) -> None:
        self._slots: dict[int, dict[Slot, None]] = {}

    def __getitem__(self, value: object) -> dict[Slot, None]:
        return self._slots.get(id(value), {})

    def add(self, value: object, slot: Slot) -> None:
        self._slots.setdefault(id(value), {})[slot] = None

    def discard(self, value: object, slot: Slot) -> None:
        self[value].pop(slot, None)
        if not self[value]:
            self._slots.pop(id(value), None)


class Journal:
    """Every changed place of this process."""

    def __init__(self) -> None:
        # A place has a second slot once someone else has written over the first.
        self._by_place: defaultdict[object, list[Slot]] = defaultdict(list)
        self.by_original = _Index()
        self.by_shared = _Index()
        self.by_unshared = _Index()
        self.by_outdated = _Index()
        self.replacements = Replacements()
        self.dirty: dict[Slot, None] = {}

    def current(self, place: Place) -> Slot | None:
        return next((slot for slot in self._by_place.get(place.key, ()) if slot.is_ours), None)

    def bottom_layer(self, place: Place, tier: Tier) -> Layer | None:
        """The addition or replacement that is in effect at a place."""
        for slot in self._by_place.get(place.key, ()):
            for layer in slot.layers:
                if layer.tier is tier and slot.shows_through(place.read()):
                    return layer
        return None

    def slot_for(self, place: Place, found: Any, layer: Layer) -> Slot:
        """The slot on which a layer belongs. This changes nothing in the host."""
        if layer.aliases and self._is_copy_of_unshared(place):
            # Rebinding that value's copies would also change the other patch's own definition.
            layer.aliases = False
        slot = (layer.aliases and self._source_of(place)) or self.current(place)
        if layer.tier is not Tier.WRAP:
            self._refuse_rival(slot.place if slot else place, layer)
        return slot or self._open(place, found)

    def push(self, slot: Slot, layer: Layer) -> None:
        """Add a layer. If that raises, ``pull`` puts the place back as it was."""
        slot.layers = sorted([*slot.layers, layer], key=lambda layer: (layer.tier, layer.position))
        self._rebuild(slot)

    def pull(self, slot: Slot, layer: Layer) -> None:
        """Take a layer off. Like the steps that it takes, it can be repeated after an interrupt."""
        slot.layers = [other for other in slot.layers if other is not layer]
        layer.disarm()
        while slot.unshared:
            self.outdate(slot, slot.unshared[-1])
            self.by_unshared.discard(slot.unshared[-1], slot)
            slot.unshared.pop()
        try:
            self._rebuild(slot)
        finally:
            if not slot.layers:
                self._close(slot)

    def rebase(self, slot: Slot, base: object) -> None:
        """Replace the value beneath the layers of a slot whose original was itself a copy."""
        self.by_original.discard(slot.original, slot)
        slot.base = base
        self.by_original.add(slot.original, slot)
        self._rebuild(slot)

    def outdate(self, slot: Slot, value: object) -> None:
        """Have the next pass rebind the globals that hold a value to the slot's."""
        slot.outdated.append(value)
        self.dirty[slot] = None
        self.by_outdated.add(value, slot)

    def forget_outdated(self, slot: Slot, values: Collection[object]) -> None:
        """Drop the outdated values that a pass has rebound. Any that it has added stay."""
        for value in values:
            self.by_outdated.discard(value, slot)
            if not self._standing_in(value):
                self.replacements.discard(value)
        del slot.outdated[: len(values)]
        if not slot.outdated:
            del self.dirty[slot]

    def copied_from(self, place: Place, value: object, slots: Collection[Slot]) -> Slot | None:
        """Which of the slots a module's global is a copy of, if it is a copy at all."""
        site = id(namespace_of(place.owner)), place.name
        replacement = self.replacements.get(value)
        for slot in slots:
            if replacement is None or site in slot.copies:
                return slot
        # One replacement may stand in several slots; then only the name tells them apart.
        standing = {slot for index in self._standing_in(value) for slot in index} if slots else ()
        module = namespace_of(place.owner).get("__name__", "")
        for slot in slots:
            if value is slot.original:
                return slot
            if replacement and (len(standing) == 1 or place.name == slot.place.name):
                return None if replacement.is_at_home(module, site, slot.place.name) else slot
        return None

    def _standing_in(self, value: object) -> list[dict[Slot, None]]:
        indexes = (self.by_shared, self.by_unshared, self.by_outdated)
        return [index[value] for index in indexes if index[value]]

    def _refuse_rival(self, place: Place, layer: Layer) -> None:
        if rival := self.bottom_layer(place, layer.tier):
            verb = "added" if layer.tier is Tier.ADD else "replaced"
            raise Refusal(f"{rival.label} has already {verb} {rival.target}, and the first stands")

    def _is_copy_of_unshared(self, place: Place) -> bool:
        if not place.in_module:
            return False
        own = self.current(place)
        value = own.base if own else place.read()
        return self.copied_from(place, value, self.by_unshared[value]) is not None

    def _source_of(self, place: Place) -> Slot | None:
        """The slot of which a module's global is a copy: one function has one stack of layers."""
        if not place.in_module:
            return None
        own = self.current(place)
        if own and any(layer.aliases for layer in own.layers):
            return own
        value = own.base if own else place.read()
        sharing = [slot for slot in self.by_original[value] if slot.shared is not value]
        slots = [*sharing, *self.by_shared[value], *self.by_outdated[value]]
        return self.copied_from(place, value, [s for s in slots if s.layers and s.is_ours])

    def _open(self, place: Place, found: Any) -> Slot:
        base = place.read()
        slot = Slot(place, base, served=found, installed=base)
        if slot.has_copies:
            slot.shared = slot.original
            self.by_original.add(slot.original, slot)
        self._by_place[place.key].append(slot)
        return slot

    def _close(self, slot: Slot) -> None:
        key = slot.place.key
        self._by_place[key] = [other for other in self._by_place[key] if other is not slot]
        if not self._by_place[key]:
            del self._by_place[key]
        self.by_original.discard(slot.original, slot)
        place = slot.place
        if place.in_class and place.name == "__new__" and place.visible() is object.__new__:
            place.write(staticmethod(plain_new))

    def _rebuild(self, slot: Slot) -> None:
        if slot.is_ours:
            value = slot.stack(slot.layers) if slot.layers else slot.base
            try:
                slot.place.write(value)
                slot.installed = value
            except BaseException:
                # Record what an interrupted write has left there, so that it can still be undone.
                slot.installed = slot.place.read()
                raise
        if slot.has_copies:
            self._share(slot)
            self._note_unshared(slot)
        if slot.place.in_class:
            self._rebuild_subclasses(slot.place.owner, slot.place.name)

    def _share(self, slot: Slot) -> None:
        spreading = [layer for layer in slot.layers if layer.aliases]
        shared = slot.stack(spreading)
        if shared is slot.shared:
            return
        if spreading or slot in self.by_shared[slot.shared]:
            self.outdate(slot, slot.shared)
        self.by_shared.discard(slot.shared, slot)
        slot.shared = shared
        if spreading:
            self.by_shared.add(shared, slot)
            if spreading[-1].tier is not Tier.WRAP:
                self.replacements.add(shared)

    def _note_unshared(self, slot: Slot) -> None:
        value = slot.installed
        if (
            slot.is_ours
            and slot.layers
            and value is not slot.shared
            and slot not in self.by_unshared[value]
        ):
            slot.unshared.append(value)
            self.by_unshared.add(value, slot)
            if slot.layers[-1].tier is not Tier.WRAP:
                self.replacements.add(value)

    def _rebuild_subclasses(self, cls: type, name: str) -> None:
        """Rebuild the patches on a method that subclasses inherit, after the base's has changed."""
        subclass: type
        for subclass in type.__subclasses__(cls):
            slot = self.current(Place(subclass, name))
            if slot and slot.base is ABSENT:
                self._rebuild(slot)
            elif name not in vars(subclass):
                self._rebuild_subclasses(subclass, name)


JOURNAL = Journal()
