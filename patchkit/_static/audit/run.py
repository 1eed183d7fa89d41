"""Audits a plugin against one release after another."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Sequence

from patchkit._declare import Patch, Target
from patchkit._static.audit.additions import spare_additions
from patchkit._static.audit.judge import Judge
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import Audit, IdleIgnore, Judgement, NamedRow, Row
from patchkit._static.audit.since import compare
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.ignores import Ignore, ignores_in
from patchkit._static.plugin.names import spelling
from patchkit._static.plugin.reach import UNDECIDED, Exposure
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.others import OtherPackages
from patchkit._static.symbols.releases import read
from patchkit._static.uses.survey import Exposed, Survey


def audit(
    roots: Sequence[ImportRoot],
    releases: Sequence[Release],
    patches: Sequence[Patch],
    others: OtherPackages,
    since: Release | None = None,
) -> Audit:
    """``patches`` are declared ones: code that only they refer to runs only in their ranges."""
    every = [since, *releases] if since else list(releases)
    named = {
        site: NamedRow(site, root.shown(scan.module.path), site.target, [])
        for root in roots
        for scan in root.scans
        for site in (*scan.sites, *scan.foreign_patches)
    }
    surveys = [Survey(len(every), with_bodies=bool(since)) for _ in roots]

    def judge_all(column: int, facts: SourceFacts) -> None:
        for root, survey in zip(roots, surveys, strict=True):
            judge = Judge(root, every[column], facts, patches, others, with_bodies=bool(since))
            for site in judge.exposures:
                own, target = named[site], judge.target_of(site)
                own.target = max(own.target, target or own.target, key=_precision)
                own.outcomes.append(judge.outcome(site, target))
            survey.look(column, judge.scene, judge.reach, judge.exposure_at)

    for column, release in enumerate(every):
        if column:
            gc.collect()  # what was inferred of the last release holds its trees, in cycles
        with read(release, every[:column]) as facts:
            judge_all(column, facts)
    spare_additions(named.values(), {n for r in roots for s in r.scans for n in s.own_attributes})
    rows: list[Row] = list(_worth_showing(named.values()))
    for root, survey in zip(roots, surveys, strict=True):
        for use, results in survey.results():
            outcomes = list(map(_judgement, every, results))
            target = next(r.conclusion.target for r in results if r.conclusion)
            rows.append(Row(use, root.shown(use.module.path), target, outcomes))
    files = [root.shown(scan.module.path) for root in roots for scan in root.scans]
    order = {file: index for index, file in enumerate(files)}
    rows.sort(key=lambda row: (order[row.file], row.site.line))
    for row in rows:
        _trace_causes(row)
        if since:
            row.outcomes = compare(row)
    idle = _ignore(roots, rows)
    for row in rows if since else ():
        del row.outcomes[0]
    return Audit(list(releases), rows, idle, since)


def _precision(target: Target) -> tuple[int, int]:
    return target.module.count("."), -len(target.path)


def _worth_showing(rows: Collection[NamedRow]) -> Iterator[NamedRow]:
    """Every import and patch; of the reads of ``module.name``, one per file of those that fail."""
    seen = {(row.file, row.target) for row in rows if row.site.how == "import"}
    reads = [row for row in rows if row.site.how == "attribute"]
    shown = set()
    for verdict in (GateVerdict.BROKEN, GateVerdict.UNKNOWN):
        for row in reads:
            fails = any(o.verdict is verdict and o.present is False for o in row.outcomes)
            if fails and (row.file, row.target) not in seen:
                seen.add((row.file, row.target))
                shown.add(row.site)
    return (row for row in rows if row.site.how != "attribute" or row.site in shown)


def _judgement(release: Release, result: Exposed) -> Judgement:
    found, exposure = result
    if found is None or exposure is Exposure.NEVER_RUNS:
        return Judgement(release, GateVerdict.OUT_OF_RANGE)
    outcome = Judgement(release, GateVerdict.OK, body=found.body)
    message = found.message
    if not message:
        return outcome._replace(cause=found.target)
    verdict = GateVerdict.BROKEN if found.certain else GateVerdict.UNKNOWN
    if exposure is Exposure.HANDLED:
        verdict, message = GateVerdict.OUT_OF_RANGE, f"{message}, and the code allows for that"
    elif exposure is Exposure.MAY_FAIL:
        verdict, message = GateVerdict.UNKNOWN, f"{message} {UNDECIDED}"
    problems = frozenset(found.certain)
    return outcome._replace(verdict=verdict, message=message, cause=found.target, problems=problems)


def _trace_causes(row: Row) -> None:
    """A name that is gone goes by where it was defined, through whichever path it was imported."""
    home = None
    for index, outcome in enumerate(row.outcomes):
        if outcome.present:
            home = outcome.cause
        elif home and outcome.cause and spelling(outcome.cause) == spelling(row.target):
            row.outcomes[index] = outcome._replace(cause=home)


def _ignore(roots: Sequence[ImportRoot], rows: Sequence[Row]) -> list[IdleIgnore]:
    """Sets aside what the comments name, and returns those that name nothing."""
    is_used = {
        (root.shown(scan.module.path), ignore): False
        for root in roots
        for scan in root.scans
        for ignore in ignores_in(scan.module)
    }
    for row in rows:
        key = row.file, Ignore(row.site.line, row.site.kind)
        for index, outcome in enumerate(row.outcomes if key in is_used else ()):
            if outcome._replace(is_old=False).is_notable:
                row.outcomes[index] = outcome._replace(verdict=GateVerdict.IGNORED)
                is_used[key] = True
    return [IdleIgnore(file, *ignore) for (file, ignore), used in is_used.items() if not used]
