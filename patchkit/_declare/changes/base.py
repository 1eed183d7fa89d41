"""The base class of every kind of change, and the protocols that a change calls.

The installer and the rules are passed in, so a change imports neither.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import ClassVar, Protocol, TypeVar

from patchkit._declare.changes.rewrite import Rewrite
from patchkit._declare.target import Target
from patchkit._declare.values import Ref, spell

Prepared = TypeVar("Prepared", covariant=True)


class Tier(IntEnum):
    """Where a value goes among the patches on one attribute, from the bottom to the top."""

    ADD = 0
    REPLACE = 1
    WRAP = 2


class Installer(Protocol[Prepared]):
    """The engine's means of changing a running host, bound to one patch.

    None of them changes anything yet: the engine commits what they return, under its lock.
    """

    def load(self, value: object) -> object:
        """The object behind a ``Ref``, imported once the target is there; else the value itself."""

    def stack(self, value: object, tier: Tier) -> Prepared:
        """Put a loaded value in the attribute or mapping entry that the patch targets."""

    def add_entries(self, entries: Mapping[str, object]) -> Prepared:
        """Put loaded values in the mapping that the patch targets, under the keys that it lacks."""

    def rewrite(self, rewrite: Rewrite) -> Prepared:
        """Give the function that the patch targets other code. This loads the rewrite's names."""

    def alias_module(self, real: str) -> Prepared:
        """Make the path that the patch targets importable as the module ``real``."""


class Rules(Protocol):
    """The rules, bound to one patch's target in a running host or in its source.

    They take values as declared, so a ``Ref`` stays one, and they keep what they find.
    """

    def fit_replacement(self, value: object) -> None:
        """A callable must take the target's calls, and find what it reads from ``self``."""

    def fit_hook(self, hook: object) -> None:
        """Like ``fit_replacement``, for a callable that takes the original first."""

    def fit_entries(self, keys: Sequence[str]) -> None:
        """The target must be a mapping that can be changed, and must lack one of the keys."""

    def fit_rewrite(self, rewrite: Rewrite) -> None:
        """The target's body must have the sites, and whatever the new code calls and reads."""


class Change(ABC):
    """What a patch does to its target. Each kind is a frozen dataclass."""

    adds_name: ClassVar[bool] = False
    """It brings a name or an entry that the host lacks, and is obsolete where the host has it."""

    adds_module: ClassVar[bool] = False
    """It adds a module that the host lacks. It is applied at once, with no import to wait for."""

    discards_original: ClassVar[bool] = False
    """The host's body stops running, so the lock records it, and a target takes one such patch."""

    takes_original_name: ClassVar[bool] = False
    """What it installs goes by the target's name, which is all that pickle sends."""

    edits_body: ClassVar[bool] = False
    """It changes the code inside the target, which stays the same object."""

    can_pause: ClassVar[bool] = False
    """A call may skip the change, so its patch may have a ``during``."""

    @property
    def adds_target(self) -> bool:
        return self.adds_name or self.adds_module

    @property
    def supplies_target(self) -> bool:
        """Whether the target's members come from this change, so that their patches follow it."""
        return self.adds_target or self.discards_original

    @property
    @abstractmethod
    def carried(self) -> tuple[object, ...]:
        """The values that it was declared with, with each ``Ref`` left unresolved."""

    @property
    def imports(self) -> tuple[Target, ...]:
        """What the code that it brings as text imports when it runs."""
        return ()

    @property
    def references(self) -> tuple[Target, ...]:
        """The symbols that it names without holding them. ``check`` follows their imports."""
        return (*(value.symbol for value in self.carried if isinstance(value, Ref)), *self.imports)

    def describe(self) -> str:
        """The change as text that is the same in every process: no addresses, no hash order."""
        return f"{type(self).__name__}({', '.join(map(spell, self.carried))})"

    def wanted_target(self, targets: Sequence[Target]) -> str | None:
        """The form that the target must have, if these targets do not suit the change."""
        if any(target.is_module for target in targets):
            return f"'module:name' for {type(self).__name__}"
        return None

    @abstractmethod
    def check(self, rules: Rules) -> None:
        """Run the rules that the change must pass. The engine and ``check`` both call this."""

    @abstractmethod
    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        """Work out the change to a running host, or raise ``Refusal``."""
