"""``AddEntries``: several keys that one of the host's mappings lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules
from patchkit._declare.target import Target
from patchkit._declare.values import spell
from patchkit._errors import DeclarationError


@dataclass(frozen=True)
class AddEntries(Change):
    """Add entries to the mapping that the target names. A key that it already has is left alone."""

    entries: Mapping[str, object]

    def __post_init__(self) -> None:
        entries = self.entries
        if not (isinstance(entries, Mapping) and entries and all(type(k) is str for k in entries)):
            raise DeclarationError(
                f"AddEntries: entries must map strings to values, not {entries!r}"
            )
        object.__setattr__(self, "entries", dict(entries))

    @property
    def carried(self) -> tuple[object, ...]:
        return tuple(self.entries.values())

    def describe(self) -> str:
        return f"AddEntries({spell(self.entries)})"

    def wanted_target(self, targets: Sequence[Target]) -> str | None:
        is_wrong = any(target.is_module or target.is_entry for target in targets)
        return "'module:mapping' for AddEntries" if is_wrong else None

    def check(self, rules: Rules) -> None:
        rules.fit_entries(list(self.entries))

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        return installer.add_entries({k: installer.load(v) for k, v in self.entries.items()})
