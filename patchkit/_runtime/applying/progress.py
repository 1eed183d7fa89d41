"""An engine's mutable record of each patch."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from patchkit._declare import Patch
from patchkit._errors import Contained
from patchkit._plan import Verdict
from patchkit._runtime.applying.effects import Effect
from patchkit._runtime.applying.installer import Setting
from patchkit._runtime.attributes.access import ABSENT
from patchkit._runtime.reporting.report import Outcome, Status


@dataclass(eq=False)
class Progress:
    patch: Patch
    position: int
    status: Status = Status.SKIPPED
    reason: str = "apply has not been called"
    hindrance: Verdict | None = None
    """For a patch that is skipped because of another: the verdict at the root of the chain."""

    premature: bool = True
    obsolete: bool = False
    effect: Effect | None = None
    """What to undo. The members of a group have one before they count as applied."""

    executions: dict[str, object] = field(default_factory=dict)
    """The spec of each module that it was tried against. A reload brings a new one."""

    stale_original: object = ABSENT
    notes: list[str] = field(default_factory=list)
    """Warnings about how it has landed, beside those of its effect."""

    setting: Setting | None = None
    values: tuple[object, ...] = ()
    """Under which setting it has landed, and with what behind each ``Ref``."""

    sharers: list[Progress] = field(default_factory=list)
    """The records, this one included, for whose sake the effect stays. They share the list."""

    is_on_loan: bool = False
    """It came from another process with a pickled function, and belongs to no engine."""

    @property
    def is_final(self) -> bool:
        """Whether planning again has no say any more."""
        return self.status in (Status.APPLIED, Status.FAILED) or self.obsolete

    def skip(self, reason: str, hindrance: Verdict | None) -> None:
        """Skip the patch; a required one that a failure has kept from landing has failed itself."""
        has_failed = hindrance is Verdict.FAILED and self.patch.required
        self.status = Status.FAILED if has_failed else Status.SKIPPED
        self.reason, self.hindrance = reason, hindrance

    def note(self, warning: str) -> None:
        if warning not in self.notes:
            self.notes.append(warning)

    def share(self, other: Progress) -> None:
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
