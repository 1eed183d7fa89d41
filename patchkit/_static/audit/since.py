"""What is worse on a release than on the one that the plugin runs on today."""

from __future__ import annotations

from functools import lru_cache

from patchkit._checks.findings import Finding, Kind
from patchkit._static.audit.rows import Judgement, Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.parsing.diffs import Difference, differences

_BADNESS = {GateVerdict.UNKNOWN: 1, GateVerdict.DRIFTED: 2, GateVerdict.BROKEN: 3}


def compare(row: Row) -> list[Judgement]:
    """A row's outcomes, with each later one judged against the first."""
    before, *later = row.outcomes
    return [before, *(_against(before, now, row) for now in later)]


@lru_cache(maxsize=1024)
def _differences(old: str, new: str, old_name: str, new_name: str) -> list[Difference]:
    """The differences in behaviour between two bodies. Cached: many classes override one method."""
    return list(differences(old, new, old_name, new_name, behaviour_only=True))


def _against(before: Judgement, now: Judgement, row: Row) -> Judgement:
    was, is_now = (_BADNESS.get(outcome.verdict, 0) for outcome in (before, now))
    is_worse = is_now > was or (is_now > 0 and bool(now.problems - before.problems))
    names = str(before.release), str(now.release)
    may_drift = before.body and now.body and not (is_worse and now.verdict.fails)
    if not (found := _differences(before.body, now.body, *names) if may_drift else []):
        return now._replace(is_old=not is_worse)
    members = ", ".join(member or "the class's own lines" for member, _ in found)
    drift = Finding(
        Kind.BODY_CHANGED,
        "{subject}, which the plugin {wanted}, differs in {host} from {found}",
        row.target.qualname,
        row.verb,
        before.release.label,
        str(now.release),
        diff="\n".join(difference.diff for difference in found),
        remark=f", in {members}" if any(member for member, _ in found) else "",
    )
    return now._replace(verdict=GateVerdict.DRIFTED, findings=(drift, *now.findings * is_worse))
