"""What is worse on a release than on the one that the plugin runs on today."""

from __future__ import annotations

from functools import lru_cache

from patchkit._static.audit.rows import Judgement, Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.parsing.diffs import Difference, differences

_BADNESS = {GateVerdict.UNKNOWN: 1, GateVerdict.DRIFTED: 2, GateVerdict.BROKEN: 3}


def compare(row: Row) -> list[Judgement]:
    """The row's outcomes, of which the first is the yardstick."""
    before, *later = row.outcomes
    return [before, *(_against(before, now, row) for now in later)]


@lru_cache(maxsize=1024)
def _differences(*texts_and_names: str) -> list[Difference]:
    """Many classes override one method."""
    return list(differences(*texts_and_names))


def _against(before: Judgement, now: Judgement, row: Row) -> Judgement:
    was, is_now = (_BADNESS.get(outcome.verdict, 0) for outcome in (before, now))
    is_worse = is_now > was or (now.verdict.fails and bool(now.problems - before.problems))
    if not (is_worse and now.verdict.fails) and before.body and now.body:
        names = str(before.release), str(now.release)
        if found := _differences(before.body, now.body, *names):
            members = ", ".join(member or "the class's own lines" for member, _ in found)
            where = f", in {members}" if any(member for member, _ in found) else ""
            verb = "replaces" if row.site.kind == "patch" else "overrides"
            message = (
                f"{row.target.qualname}, which the plugin {verb}, differs in {now.release} "
                f"from {before.release.label}{where}"
            )
            message += f"; {now.message}" if is_worse else ""
            diff = "\n".join(difference.diff for difference in found)
            return now._replace(verdict=GateVerdict.DRIFTED, message=message, diff=diff)
    return now._replace(is_old=not is_worse)
