"""What every format of the report of ``check`` shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from patchkit._checks.findings import Kind
from patchkit._static.gate.results import GateVerdict, Matrix, Result

ORDER = ("broken", "drifted", "obsolete", "unknown", "ignored", "ok", "out-of-range")
_STATUS = {Kind.BODY_CHANGED: "drifted", Kind.OBSOLETE: "obsolete"}


class Detail(NamedTuple):
    """One finding or doubt, with all the patches and releases for which it reads the same."""

    ids: list[str]
    versions: list[str]
    status: str
    kind: str
    message: str
    diff: str


def status_of(result: Result) -> str:
    """A result's verdict, or ``obsolete`` for a patch that is fine only for being needless."""
    return "obsolete" if result.verdict is GateVerdict.OK and result.is_obsolete else result.verdict


def cell(result: Result) -> str:
    """A result's text in the matrix."""
    return "-" if result.verdict is GateVerdict.OUT_OF_RANGE else str(status_of(result))


def title(matrix: Matrix) -> str:
    """A matrix's heading."""
    return f"Patch set {matrix.patch_set.name} against {matrix.patch_set.host}"


def tally(statuses: Iterable[str]) -> str:
    """The counts of the statuses, the worst first."""
    counts = Counter(map(str, statuses))
    parts = [f"{counts[name]} {name}" for name in ORDER if counts[name]]
    return ", ".join(parts) or "nothing to check"


def details(matrix: Matrix) -> list[Detail]:
    """A matrix's findings, merged across patches and releases."""
    merged: dict[tuple[object, ...], Detail] = {}
    for row in matrix.rows.values():
        for detail in _across_releases(row):
            key = (tuple(detail.versions), detail.status, detail.message, detail.diff)
            if merged.setdefault(key, detail) is not detail:
                merged[key].ids.extend(detail.ids)
    return sorted(merged.values(), key=lambda detail: ORDER.index(detail.status))


def _across_releases(row: list[Result]) -> Iterable[Detail]:
    merged: dict[tuple[str, ...], Detail] = {}
    for result in row:
        for finding in result.standing:
            status = _STATUS.get(finding.kind, "broken") if finding.certain else "unknown"
            general = finding.in_any_release(str(result.release), result.release.host).message
            change = finding.diff.partition("\n@@")[2]
            detail = Detail([result.patch.id], [], status, str(finding.kind), general, finding.diff)
            detail = merged.setdefault((status, general, change), detail)
            detail.versions.append(result.release.label)
    return merged.values()
