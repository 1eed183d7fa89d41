"""``AliasModule``: a second path to a module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules
from patchkit._declare.target import Target, is_dotted_name
from patchkit._errors import DeclarationError


@dataclass(frozen=True)
class AliasModule(Change):
    """Make the target module path importable as the module ``real``, unless the path exists."""

    real: str

    adds_module = True

    def __post_init__(self) -> None:
        if not (isinstance(self.real, str) and is_dotted_name(self.real)):
            raise DeclarationError(f"AliasModule: real must be a module path, not {self.real!r}")

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.real,)

    @property
    def references(self) -> tuple[Target, ...]:
        return (Target(self.real),)

    def wanted_target(self, targets: Sequence[Target]) -> str | None:
        target, *others = targets
        if others or not target.is_module:
            return "one module path for AliasModule"
        return "another path than the real module's" if target.module == self.real else None

    def check(self, rules: Rules) -> None:
        """A module has no signature to fit. That it exists is checked as for any reference."""

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        return installer.alias_module(self.real)
