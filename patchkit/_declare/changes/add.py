"""``Add``: a name that the host lacks."""

from __future__ import annotations

from dataclasses import dataclass

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules, Tier


@dataclass(frozen=True)
class Add(Change):
    """Add a name or a mapping entry, unless the host already has it."""

    value: object

    adds_name = True

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.value,)

    def check(self, rules: Rules) -> None:
        rules.fit_replacement(self.value)

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        return installer.stack(installer.load(self.value), Tier.ADD)
