"""The outcome of an audit: one row for each site, with one outcome for each release."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.ignores import KINDS
from patchkit._static.plugin.sites import Site, Use
from patchkit._static.sources import Release


class Judgement(NamedTuple):
    release: Release
    verdict: GateVerdict
    message: str = ""
    present: bool | None = None
    """Whether the release has the target."""

    adds: bool = False
    """The target is not there, but what would hold it is."""

    cause: Target | None = None
    """Where the host defines the target, or the first part of it that the host lacks."""

    problems: frozenset[str] = frozenset()
    """Keys that are the same for the same problem in every release."""

    body: str = ""
    """The host's code that the site overrides or replaces."""

    diff: str = ""
    is_old: bool = False
    """It is no worse than on the release that ``--since`` names."""

    @property
    def is_notable(self) -> bool:
        return not self.is_old and (self.verdict.fails or self.verdict is GateVerdict.UNKNOWN)


@dataclass(eq=False)
class Row:
    site: Site | Use
    file: str
    target: Target
    outcomes: list[Judgement]


@dataclass(eq=False)
class NamedRow(Row):
    """Of an import or a patch."""

    site: Site


class IdleIgnore(NamedTuple):
    file: str
    line: int
    kind: str

    @property
    def message(self) -> str:
        if self.kind not in KINDS:
            return f"ignore[{self.kind}] names no kind of site; they are {', '.join(KINDS)}"
        return f"ignore[{self.kind}] hides nothing on these releases"


class Audit(NamedTuple):
    releases: list[Release]
    """One for each outcome of a row."""

    rows: list[Row]
    idle_ignores: list[IdleIgnore]
    since: Release | None = None
