"""What a kind of change may ask for. The tools are handed to it, so it imports none of them."""

from __future__ import annotations

from enum import IntEnum
from typing import Protocol, TypeVar

from patchkit._declare.changes.rewrite import Rewrite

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
        """The same, for a callable that is handed the original first."""

    def fit_rewrite(self, rewrite: Rewrite) -> None:
        """The target's body must have the sites, and whatever the new code calls and reads."""
