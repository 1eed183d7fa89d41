"""The outcome of checking patches against releases."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Patch, PatchSet, in_range
from patchkit._declare.kinds import StringEnum
from patchkit._static.sources import Release


class GateVerdict(StringEnum):
    """What ``check`` says of a patch, or ``audit`` of a site, for one release."""

    OK = "ok"
    BROKEN = "broken"
    DRIFTED = "drifted"
    UNKNOWN = "unknown"
    OUT_OF_RANGE = "out-of-range"
    IGNORED = "ignored"

    @property
    def fails(self) -> bool:
        return self in (GateVerdict.BROKEN, GateVerdict.DRIFTED)


@dataclass(frozen=True)
class Result:
    """One patch checked against one release."""

    patch: Patch
    release: Release
    observed: tuple[Finding, ...]
    """Everything that the checks saw. They also run out of range, to judge the range itself."""

    @property
    def applies(self) -> bool:
        return in_range(self.patch.versions, self.release.version) is not False

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.standing if finding.certain]

    @property
    def doubts(self) -> list[str]:
        return [finding.message for finding in self.standing if not finding.certain]

    @property
    def waived(self) -> list[Finding]:
        return [f for f in self.observed if self.applies and f.is_waived_by(self.patch)]

    @property
    def standing(self) -> list[Finding]:
        return [f for f in self.observed if self.applies and not f.is_waived_by(self.patch)]

    @property
    def is_obsolete(self) -> bool:
        return any(finding.kind is Kind.OBSOLETE for finding in self.findings)

    @property
    def verdict(self) -> GateVerdict:
        if not self.applies:
            return GateVerdict.OUT_OF_RANGE
        kinds = {finding.kind for finding in self.findings} - {Kind.OBSOLETE}
        if kinds:
            return GateVerdict.DRIFTED if kinds == {Kind.BODY_CHANGED} else GateVerdict.BROKEN
        return GateVerdict.UNKNOWN if self.doubts else GateVerdict.OK


class Matrix(NamedTuple):
    """A set checked against several releases."""

    patch_set: PatchSet
    releases: list[Release]
    rows: dict[str, list[Result]]
    """By patch id, with one result for each release."""

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows.values() for result in row]

    def spell(self, versions: Collection[str]) -> str:
        """List releases, with a long run of neighbouring columns as "1.0 to 1.9"."""
        labels = dict.fromkeys(release.label for release in self.releases)
        runs = [list(run) for chosen, run in groupby(labels, versions.__contains__) if chosen]
        return ", ".join(f"{r[0]} to {r[-1]}" if len(r) > 3 else ", ".join(r) for r in runs)
