"""A checked patch, ready to be put into effect and taken back. One class for each mechanism."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any

from patchkit._errors import Contained
from patchkit._runtime.applying.locate import Location, place_now
from patchkit._runtime.attributes.access import ABSENT
from patchkit._runtime.copies import instances
from patchkit._runtime.imports.aliases import ALIASES, ModuleAlias
from patchkit._runtime.imports.watcher import WATCHER
from patchkit._runtime.undo.journal import JOURNAL, Slot
from patchkit._runtime.undo.layers import Layer

if TYPE_CHECKING:
    from patchkit._runtime.undo.bodies import BodyChange, EditedFunction


class Effect(ABC):
    """A prepared change to the running host, which can be committed and withdrawn.

    Building one may import. ``commit`` and ``withdraw`` run under the lock, so they never do.
    """

    @property
    def module(self) -> str | None:
        """The module that it lives in, and has to be applied again after a reload."""
        return None

    @property
    def copied_original(self) -> object:
        """The host's object, if other modules may go on holding it after a reload."""
        return ABSENT

    @property
    def warnings(self) -> Sequence[str]:
        return ()

    @abstractmethod
    def commit(self, stale_original: object) -> None:
        """Take effect. ``stale_original`` is the ``copied_original`` from before a reload."""

    def after_commit(self) -> None:  # noqa: B027
        """Whatever is left to do outside the lock."""

    @abstractmethod
    def withdraw(self) -> None:
        """Undo ``commit``, however far it got. It is called again if it is interrupted."""

    @abstractmethod
    def displacement(self) -> str | None:
        """What has taken the patch's place, if anything has."""


@dataclass(eq=False)
class AttributeEffect(Effect):
    """A layer on an attribute or a mapping entry."""

    location: Location
    layer: Layer
    slot: Slot | None = field(default=None, init=False)

    @property
    def module(self) -> str:
        return self.location.module

    @property
    def copied_original(self) -> object:
        return self.slot.original if self.slot and self.slot.has_copies else ABSENT

    @property
    def warnings(self) -> Sequence[str]:
        return self.layer.warnings

    def commit(self, stale_original: object) -> None:
        self.slot = JOURNAL.slot_for(self.location.place, self.location.found, self.layer)
        JOURNAL.push(self.slot, self.layer)
        if stale_original is not ABSENT and self.layer.aliases and self.slot.has_copies:
            self.slot.has_stale_copies = True
            JOURNAL.outdate(self.slot, stale_original)

    def withdraw(self) -> None:
        if self.slot:
            JOURNAL.pull(self.slot, self.layer)

    def displacement(self) -> str | None:
        value = place_now(self.location).visible()
        if value is ABSENT:
            return f"{self.location.target} has been removed since"
        if self.slot and self.slot.shows_through(value):
            return None
        return f"{self.location.target} has since been overwritten with {_name_of(value)}"


@dataclass(eq=False)
class ClassEffect(AttributeEffect):
    """Another class in a class's place. The original and its instances must go on working."""

    original: type
    pins: list[tuple[EditedFunction, BodyChange]]

    def commit(self, stale_original: object) -> None:
        super().commit(stale_original)
        instances.keep_picklable(self.original)
        for function, change in self.pins:
            function.push(change)

    def withdraw(self) -> None:
        for function, change in self.pins:
            function.pull(change)
        instances.let_go(self.original)
        super().withdraw()


@dataclass(eq=False)
class EntriesEffect(Effect):
    """Several new entries of one mapping."""

    entries: Sequence[AttributeEffect]

    @property
    def module(self) -> str:
        return self.entries[0].module

    @property
    def warnings(self) -> Sequence[str]:
        return self.entries[0].warnings

    def commit(self, stale_original: object) -> None:
        for entry in self.entries:
            entry.commit(ABSENT)

    def withdraw(self) -> None:
        for entry in self.entries:
            entry.withdraw()

    def displacement(self) -> str | None:
        return next(filter(None, (entry.displacement() for entry in self.entries)), None)


@dataclass(eq=False)
class AliasEffect(Effect):
    """A module path that stands for another."""

    alias: ModuleAlias

    def commit(self, stale_original: object) -> None:
        ALIASES.add(self.alias)

    def after_commit(self) -> None:
        if parent := self.alias.plain_parent:
            WATCHER.watch(parent, self.alias.open_parent)
            self.alias.open_parent(parent)

    def withdraw(self) -> None:
        ALIASES.remove(self.alias)

    def displacement(self) -> str | None:
        module = sys.modules.get(self.alias.name)
        if module is None or module is sys.modules.get(self.alias.real):
            return None
        return f"sys.modules now holds another module under {self.alias.name}"


def _name_of(value: Any) -> str:
    if type(value) is FunctionType:
        return f"{value.__globals__.get('__name__')}:{value.__code__.co_name}"
    with Contained():
        return f"{value.__module__}:{value.__qualname__}"
    return f"a {type(value).__name__}"
