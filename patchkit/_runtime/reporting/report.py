"""The state of an engine's patches at one moment."""

from __future__ import annotations

from collections import Counter
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from typing import TypeVar, overload

from patchkit._declare.kinds import StringEnum
from patchkit._suggest import did_you_mean

_Default = TypeVar("_Default")


class Status(StringEnum):
    """The state of a patch in a running process."""

    APPLIED = "applied"
    PENDING = "pending"
    SKIPPED = "skipped"
    FAILED = "failed"
    DISABLED = "disabled"
    DISPLACED = "displaced"
    REVERTED = "reverted"


_ALWAYS_COUNTED = (Status.APPLIED, Status.PENDING, Status.SKIPPED, Status.FAILED)


@dataclass(frozen=True)
class Outcome:
    """What has become of one patch. Every status but ``applied`` has a reason."""

    id: str
    status: Status
    reason: str = ""
    warnings: tuple[str, ...] = ()
    premature: bool = False
    """Skipped only because this process has not reached its phase, or given its guard's facts."""

    def __str__(self) -> str:
        return f"{self.id} {self.status}: {self.reason}".removesuffix(": ")


class Report:
    """Outcomes by id. Iterating gives them in order of application."""

    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        self._outcomes = {outcome.id: outcome for outcome in outcomes}

    def __getitem__(self, id: str) -> Outcome:
        if id not in self._outcomes:
            raise KeyError(f"no patch has the id {id}{did_you_mean(id, self._outcomes)}")
        return self._outcomes[id]

    def __contains__(self, id: object) -> bool:
        return id in self._outcomes

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self._outcomes.values())

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        return f"<Report: {self.summary()}>"

    @overload
    def get(self, id: str) -> Outcome | None: ...

    @overload
    def get(self, id: str, default: _Default) -> Outcome | _Default: ...

    def get(self, id: str, default: object = None) -> object:
        """The outcome of one patch, or ``default`` if no patch has that id."""
        return self._outcomes.get(id, default)

    def keys(self) -> KeysView[str]:
        """The ids, in order of application."""
        return self._outcomes.keys()

    def values(self) -> ValuesView[Outcome]:
        """The outcomes, in order of application."""
        return self._outcomes.values()

    def items(self) -> ItemsView[str, Outcome]:
        """Each id with its outcome, in order of application."""
        return self._outcomes.items()

    def summary(self) -> str:
        """For example ``"9 applied, 2 pending, 4 skipped, 0 failed, 1 disabled"``."""
        counts = Counter(outcome.status for outcome in self)
        shown = (status for status in Status if counts[status] or status in _ALWAYS_COUNTED)
        return ", ".join(f"{counts[status]} {status}" for status in shown)
