"""An engine's record of each patch, and how several engines share one patch.

A plugin may build an engine for each call, or have its module reloaded. Such a patch is applied
once, and stays until the last engine reverts it. Its set's name and its id identify it, since a
reload makes every object anew.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from weakref import WeakSet

from patchkit._declare import Patch, Ref
from patchkit._declare.values import spell
from patchkit._errors import Contained, Refusal
from patchkit._plan import Verdict
from patchkit._runtime.applying.effects import Effect
from patchkit._runtime.applying.installer import ApplyContext
from patchkit._runtime.attributes.access import ABSENT, is_class, look_up
from patchkit._runtime.attributes.descriptors import inner_layers
from patchkit._runtime.imports.inspection import namespace_of
from patchkit._runtime.reporting.report import Outcome, Status


@dataclass(eq=False)
class PatchRecord:
    """One engine's mutable state of one patch."""

    patch: Patch
    position: int
    status: Status = Status.SKIPPED
    reason: str = "apply has not been called"
    blocked_by: Verdict | None = None
    """For a patch that is skipped because of another: the verdict at the root of the chain."""

    premature: bool = True
    obsolete: bool = False
    effect: Effect | None = None
    """What to undo. The members of a group have one before they count as applied."""

    executions: dict[str, object] = field(default_factory=dict)
    """The spec of each module that it was tried against. A reload brings a new one."""

    stale_original: object = ABSENT
    notes: list[str] = field(default_factory=list)
    """Warnings about how it was applied, beside those of its effect."""

    setting: ApplyContext | None = None
    values: tuple[object, ...] = ()
    """The context in which it was applied, and its values with each ``Ref`` resolved."""

    sharers: list[PatchRecord] = field(default_factory=list)
    """The records that share the effect, this one included. They all hold the same list."""

    is_inherited: bool = False
    """It came from another process with a pickled function, and belongs to no engine."""

    @property
    def is_final(self) -> bool:
        """Whether the status is settled, so that planning again cannot change it."""
        return self.status in (Status.APPLIED, Status.FAILED) or self.obsolete

    def skip(self, reason: str, blocked_by: Verdict | None) -> None:
        """Skip the patch, or fail it if it is required and a failed patch blocks it."""
        has_failed = blocked_by is Verdict.FAILED and self.patch.required
        self.status = Status.FAILED if has_failed else Status.SKIPPED
        self.reason, self.blocked_by = reason, blocked_by

    def note(self, warning: str) -> None:
        if warning not in self.notes:
            self.notes.append(warning)

    def share(self, other: PatchRecord) -> None:
        """Hold the effect that another engine has given the same patch."""
        other.sharers[:] = [*(other.sharers or [other]), self]
        self.effect, self.values, self.sharers = other.effect, other.values, other.sharers

    def withdraw(self, *, for_all: bool = False) -> None:
        others = [other for other in self.sharers if other is not self]
        self.sharers[:] = [] if for_all else others
        self.sharers, self.notes = [], []
        if for_all:
            for other in others:
                other.effect = None
        elif others:
            self.effect = None
        if effect := self.effect:
            try:
                effect.withdraw()
            except KeyboardInterrupt:
                effect.withdraw()
                raise
            finally:
                self.effect = None

    def is_in_effect(self) -> bool:
        return self.effect is not None and _displacement(self.effect) is None

    def outcome(self) -> Outcome:
        """The state now: whether an applied patch is still in effect is looked up afresh."""
        id, effect = self.patch.id, self.effect
        if self.status is not Status.APPLIED or effect is None:
            return Outcome(id, self.status, self.reason, premature=self.premature)
        if (module := effect.module) and module not in sys.modules:
            return Outcome(id, Status.PENDING, f"waits for {module} to be imported again")
        if displacement := _displacement(effect):
            return Outcome(id, Status.DISPLACED, f"{displacement}; the patch has no effect there")
        return Outcome(id, Status.APPLIED, warnings=(*effect.warnings, *self.notes))


def _displacement(effect: Effect) -> str | None:
    with Contained():
        return effect.displacement()
    return "what now stands in its target's place cannot be read"


_RECORDS: defaultdict[tuple[str, str], WeakSet[PatchRecord]] = defaultdict(WeakSet)


def register(set_name: str, record: PatchRecord) -> None:
    """Make a record known to the other engines of this process."""
    _RECORDS[set_name, record.patch.id].add(record)


def namesakes(set_name: str, record: PatchRecord) -> list[PatchRecord]:
    """The other engines' records under the same set name and patch id."""
    return [other for other in _RECORDS[set_name, record.patch.id] if other is not record]


def applied() -> list[PatchRecord]:
    """The records of every engine whose patch is in effect."""
    return [record for records in _RECORDS.values() for record in records if record.effect]


def loaded_values(patch: Patch) -> tuple[object, ...]:
    """What the change carries, with each ``Ref`` as it stands now. This imports nothing."""
    return tuple(
        look_up(sys.modules.get(value.module), value.symbol.path)
        if isinstance(value, Ref)
        else value
        for value in patch.change.carried
    )


def join_repeat(set_name: str, record: PatchRecord) -> bool:
    """Share the effect that another engine has given the patch, if one has."""
    patch = record.patch
    rivals = [
        other
        for other in namesakes(set_name, record)
        if other.effect and other.patch.targets == patch.targets and other.is_in_effect()
    ]
    values = loaded_values(patch) if rivals else ()
    is_edited = False
    for other in rivals:
        if _declaration(other.patch) != _declaration(patch):
            continue
        if _code(other.values) != _code(values):
            is_edited |= "<lambda>" not in patch.change.describe()
        elif _state(other.values) == _state(values):
            record.share(other)
            if other.is_inherited:
                other.withdraw()
                other.status = Status.REVERTED
            return True
    if is_edited:
        raise Refusal("another engine has applied an earlier version of its code (revert that one)")
    if rivals:
        record.note(f"another engine has applied a different {patch.id} of set {set_name} there")
    return False


def _declaration(patch: Patch) -> object:
    return patch.change.describe(), patch.aliases, patch.during


def _code(values: tuple[object, ...]) -> list[object]:
    functions = [part for part in _parts(values) if type(part) is FunctionType]
    return [function.__code__.replace(co_firstlineno=1) for function in functions]


def _state(values: tuple[object, ...]) -> list[str]:
    return [spell(part) for part in _parts(values)]


def _parts(values: tuple[object, ...]) -> Iterator[object]:
    """The values and their contents, which tell apart two from one factory or one class."""
    for value in values:
        layers: list[Any] = inner_layers(value)
        for layer in layers:
            yield layer
            if type(layer) is FunctionType:
                yield layer.__defaults__, layer.__kwdefaults__
                for cell in layer.__closure__ or ():
                    with suppress(ValueError):
                        yield cell.cell_contents
            elif isinstance(layer, functools.partial):
                yield layer.args, layer.keywords
            elif is_class(layer):
                yield from (inner_layers(member)[-1] for member in vars(layer).values())
            else:
                yield namespace_of(getattr(layer, "__self__", layer))
