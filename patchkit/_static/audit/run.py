"""Audits a plugin against one release after another."""

from __future__ import annotations

import ast
import gc
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from patchkit._checks.bodies.sites import shortened
from patchkit._declare import Patch, Target
from patchkit._static.audit.additions import spare_additions
from patchkit._static.audit.judge import Judge
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import Audit, IdleIgnore, NamedRow, Row, Unchecked, judgement_of
from patchkit._static.audit.since import compare
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.ignores import Ignore, ignores_in
from patchkit._static.plugin.names import spelling
from patchkit._static.plugin.reach import Exposure
from patchkit._static.plugin.sites import Site
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.others import OtherPackages
from patchkit._static.symbols.releases import read
from patchkit._static.uses.collector import Exposed, UseCollector
from patchkit._static.uses.rules import CheckResult, conclude


def audit(
    roots: Sequence[ImportRoot],
    releases: Sequence[Release],
    patches: Sequence[Patch],
    others: OtherPackages,
    since: Release | None = None,
) -> Audit:
    """Judge every site against each release.

    ``patches`` are declared ones: code that only they refer to runs only in their ranges.
    """
    every = [since, *releases] if since else list(releases)
    named = {
        site: NamedRow(site, site.kind, root.shown(scan.module.path), site.target, [])
        for root in roots
        for scan in root.scans
        for site in (*scan.sites, *scan.foreign_patches)
    }
    collectors = [UseCollector(len(every)) for _ in roots]
    fits: dict[Site, list[tuple[CheckResult | None, Exposure]]] = defaultdict(list)

    def judge_all(column: int, facts: SourceFacts) -> None:
        for root, collector in zip(roots, collectors, strict=True):
            judge = Judge(root, every[column], facts, patches, others, with_drift=bool(since))
            for site in judge.sites:
                own, target = named[site], judge.target_of(site)
                own.target = max(own.target, target or own.target, key=_precision)
                outcome, fit = judge.outcome(site, target)
                own.outcomes.append(outcome)
                if site.kind == "patch":
                    fits[site].append((fit, judge.fit_exposure(site)))
            collector.check(column, judge.context, judge.reach, judge.exposure_at)

    for column, release in enumerate(every):
        if column:
            gc.collect()  # inference keeps the last release's trees alive in reference cycles
        with read(release, every[:column]) as facts:
            judge_all(column, facts)
    for site, results in fits.items():
        _add_fits(named[site], results)
    spare_additions(named.values(), {n for r in roots for s in r.scans for n in s.own_attributes})
    rows: list[Row] = list(_worth_showing(named.values()))
    for root, collector in zip(roots, collectors, strict=True):
        for rule, use, exposed in collector.results():
            outcomes = list(map(judgement_of, every, exposed))
            target = next(each.conclusion.result.target for each in exposed if each.conclusion)
            rows.append(
                Row(use, rule.kind, root.shown(use.module.path), target, outcomes, rule.verb)
            )
    scans = {root.shown(scan.module.path): scan for root in roots for scan in root.scans}
    order = {file: index for index, file in enumerate(scans)}
    rows.sort(key=lambda row: (order[row.file], row.site.line))
    for row in rows:
        _trace_causes(row)
        if since:
            row.outcomes = compare(row)
    idle = _ignore(roots, rows)
    for row in rows if since else ():
        del row.outcomes[0]
    unchecked = [
        Unchecked(file, node.lineno, shortened(ast.unparse(node)))
        for file, scan in scans.items()
        for node in sorted(scan.unchecked, key=lambda node: node.lineno)
    ]
    return Audit(list(releases), rows, idle, unchecked, since)


def _add_fits(row: NamedRow, fits: Sequence[tuple[CheckResult | None, Exposure]]) -> None:
    """Where a patch's target exists, replace its verdict with the one on how its value fits."""
    for index, conclusion in enumerate(conclude([result for result, _ in fits])):
        if conclusion:
            name = row.outcomes[index]
            fit = judgement_of(name.release, Exposed(conclusion, fits[index][1], None))
            row.outcomes[index] = fit._replace(
                present=True, cause=name.cause, declaration=name.declaration
            )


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


def _trace_causes(row: Row) -> None:
    """Give each outcome the target's earlier declaration, and a name that is gone its old home."""
    home = sound = None
    for index, outcome in enumerate(row.outcomes):
        if outcome.present:
            home = outcome.cause
        elif home and outcome.cause and spelling(outcome.cause) == spelling(row.target):
            outcome = outcome._replace(cause=home)
        row.outcomes[index] = outcome._replace(earlier=sound)
        if outcome.declaration and (sound is None or not outcome.is_notable):
            sound = outcome.release, outcome.declaration


def _ignore(roots: Sequence[ImportRoot], rows: Sequence[Row]) -> list[IdleIgnore]:
    """Sets aside what the comments name, and returns those that name nothing."""
    is_used = {
        (root.shown(scan.module.path), ignore): False
        for root in roots
        for scan in root.scans
        for ignore in ignores_in(scan.module)
    }
    for row in rows:
        for index, outcome in enumerate(row.outcomes):
            is_drift = outcome.verdict is GateVerdict.DRIFTED
            for kind in (outcome.verdict, row.kind) if is_drift else (row.kind,):
                key = row.file, Ignore(row.site.line, str(kind))
                if key in is_used and outcome._replace(is_old=False).is_notable:
                    row.outcomes[index] = outcome._replace(verdict=GateVerdict.IGNORED)
                    is_used[key] = True
    return [IdleIgnore(file, *ignore) for (file, ignore), used in is_used.items() if not used]
