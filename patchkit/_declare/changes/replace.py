"""``Replace``: another object in the target's place."""

from __future__ import annotations

from dataclasses import dataclass

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules, Tier


@dataclass(frozen=True)
class Replace(Change):
    """Swap a function, method, property, class, constant or mapping entry that must exist."""

    value: object

    discards_original = True

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.value,)

    def check(self, rules: Rules) -> None:
        rules.fit_replacement(self.value)

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        return installer.stack(installer.load(self.value), Tier.REPLACE)
