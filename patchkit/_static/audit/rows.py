"""The outcome of an audit: one row for each site, with one judgement for each release."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from patchkit._checks.findings import Finding, Kind, describe
from patchkit._declare import Target
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.reach import UNDECIDED, Exposure
from patchkit._static.plugin.sites import Site, Use
from patchkit._static.sources import Release
from patchkit._static.uses.collector import RULES, Exposed
from patchkit._static.uses.context import Declaration

KINDS = ("import", "patch", *(rule.kind for rule in RULES))
"""The kinds of site."""
IGNORABLE = (*KINDS, str(GateVerdict.DRIFTED))
"""What ``ignore[...]`` may name."""


class Judgement(NamedTuple):
    """One site under one release."""

    release: Release
    verdict: GateVerdict
    findings: tuple[Finding, ...] = ()
    present: bool | None = None
    """Whether the release has the target."""
    adds: bool = False
    """The target is not there, but what would hold it is."""
    cause: Target | None = None
    """Where the host defines the target, or the first part of it that the host lacks."""
    problems: frozenset[Hashable] = frozenset()
    """Keys that are the same for the same problem in every release."""
    body: str = ""
    """The host's code that the site overrides, replaces or has copied."""
    declaration: Declaration | None = None
    earlier: tuple[Release, Declaration] | None = None
    """The target's declaration in the last release on which the site was sound."""
    is_old: bool = False
    """It is no worse than on the release that ``--since`` names."""

    @property
    def message(self) -> str:
        """The findings as text."""
        return describe(self.findings)

    @property
    def diff(self) -> str:
        """How the host's code has changed, where the site has drifted."""
        return "\n".join(finding.diff for finding in self.findings if finding.diff)

    @property
    def is_notable(self) -> bool:
        """Whether a report shows it by default."""
        return not self.is_old and (self.verdict.fails or self.verdict is GateVerdict.UNKNOWN)

    def under(self, exposure: Exposure) -> Judgement:
        """The judgement adjusted for a site's guards. One without findings stays as it is."""
        verdict, remark = {
            Exposure.HANDLED: (GateVerdict.OUT_OF_RANGE, ", and the code allows for that"),
            Exposure.MAY_FAIL: (GateVerdict.UNKNOWN, f" {UNDECIDED}"),
        }.get(exposure, (self.verdict, ""))
        findings = tuple(each._replace(remark=each.remark + remark) for each in self.findings)
        return self._replace(verdict=verdict, findings=findings) if findings else self


def judgement_of(release: Release, exposed: Exposed) -> Judgement:
    """The verdict that follows from a rule's conclusion."""
    if exposed.conclusion is None or exposed.exposure is Exposure.NEVER_RUNS:
        return Judgement(release, GateVerdict.OUT_OF_RANGE)
    result, findings = exposed.conclusion
    verdict = GateVerdict.UNKNOWN if findings else GateVerdict.OK
    if kinds := {finding.kind for finding in findings.values() if finding.certain}:
        verdict = GateVerdict.DRIFTED if kinds == {Kind.BODY_CHANGED} else GateVerdict.BROKEN
    return Judgement(
        release,
        verdict,
        tuple(findings.values()),
        cause=result.target,
        problems=frozenset(findings),
        body=result.body,
        declaration=result.declaration,
    ).under(exposed.exposure)


@dataclass(eq=False)
class Row:
    """One site of the plugin."""

    site: Site | Use
    kind: str
    file: str
    target: Target
    outcomes: list[Judgement]
    verb: str = "replaces"
    """What the plugin does with the host's code, for the sentence on drift."""


@dataclass(eq=False)
class NamedRow(Row):
    """An import or a patch: a site that spells out its target."""

    site: Site


class IdleIgnore(NamedTuple):
    """An ``ignore`` comment that sets nothing aside."""

    file: str
    line: int
    kind: str

    @property
    def message(self) -> str:
        """Why it has no effect."""
        if self.kind not in IGNORABLE:
            return f"ignore[{self.kind}] names no kind of site; they are {', '.join(IGNORABLE)}"
        return f"ignore[{self.kind}] hides nothing on these releases"


class Unchecked(NamedTuple):
    """A host name that the plugin holds in a string or computes, so that no site covers it."""

    file: str
    line: int
    code: str


class Audit(NamedTuple):
    """All that an audit has found."""

    releases: list[Release]
    """One for each outcome of a row."""
    rows: list[Row]
    idle_ignores: list[IdleIgnore]
    unchecked: list[Unchecked]
    since: Release | None = None
