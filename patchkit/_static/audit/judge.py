"""Gives each site a verdict for each release."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from patchkit._checks import rules
from patchkit._checks.hints import with_hint
from patchkit._declare import Host, Patch, Target, in_range
from patchkit._static.audit.additions import blind_writes, spare_additions
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import Judgement, Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.reach import Exposure, Reach, entry_points, exposure_of
from patchkit._static.plugin.sites import Site, Unit
from patchkit._static.sources import Release
from patchkit._static.symbols.classes import node_routine, routine_of
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.releases import read


def audit(
    roots: Sequence[ImportRoot], releases: Sequence[Release], patches: Sequence[Patch] = ()
) -> list[Row]:
    """``patches`` are declared ones: code that only they refer to runs only in their ranges."""
    rows = {
        site: Row(site, root.shown(scan.module.path), site.target, [])
        for root in roots
        for scan in root.scans
        for site in scan.sites
    }
    for release in releases:
        with read(release) as facts:
            for root in roots:
                judge = _Judge(root, release, facts, patches)
                for site in judge.exposures:
                    row, target = rows[site], judge.target_of(site)
                    row.target = max(row.target, target or row.target, key=_precision)
                    row.outcomes.append(judge.outcome(site, target))
    spare_additions(rows.values(), {n for r in roots for s in r.scans for n in s.own_attributes})
    return list(_worth_showing(rows.values()))


def _precision(target: Target) -> tuple[int, int]:
    return target.module.count("."), -len(target.path)


def _worth_showing(rows: Collection[Row]) -> Iterator[Row]:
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


class _Judge:
    """Judges the sites of one import root against one release."""

    def __init__(
        self, root: ImportRoot, release: Release, facts: SourceFacts, patches: Sequence[Patch]
    ) -> None:
        self._root, self._release, self._facts = root, release, facts
        reach = Reach(root.plugin, Host(release.host, release.version), facts)
        reached = reach.spread(self._starts(patches), strict=False)
        self.exposures = {
            site: min(
                reach.of_site(site),
                reached.get(site.unit, Exposure.FAILS),
                reached.get(Unit(site.unit.module), Exposure.FAILS),
            )
            for scan in root.scans
            for site in scan.sites
        }
        running = [site for site, exposure in self.exposures.items() if exposure]
        self._provided = {str(self.target_of(site)) for site in blind_writes(running)}
        self._provided |= {str(patch.targets[0]) for patch in patches if patch.change.adds_module}

    def _starts(self, patches: Sequence[Patch]) -> dict[Unit, Exposure]:
        plugin = self._root.plugin
        declared: dict[Unit, Exposure] = {}
        for patch in patches:
            for symbol in filter(plugin.facts.covers, patch.change.references):
                exposure = exposure_of(in_range(patch.versions, self._release.version))
                # The packages above the module are imported for other reasons too.
                for unit in (Unit(symbol.module), *plugin.units(symbol, is_import=False)):
                    declared[unit] = max(exposure, declared.get(unit, exposure))
        return dict.fromkeys(entry_points(plugin, self._root.scans), Exposure.FAILS) | declared

    def target_of(self, site: Site) -> Target | None:
        """The site's target, split into module and attributes as this release has them."""
        if site.how == "attribute":
            return self._facts.imported_part(site.target)
        target = site.target
        while site.kind == "patch" and len(target.path) > 1:
            inner = Target(f"{target.module}.{target.path[0]}", target.path[1:], target.key)
            if not self._facts.is_module(Target(target.module, target.path[:1]), inner.module):
                break
            target = inner
        return target

    def outcome(self, site: Site, target: Target | None) -> Judgement:
        release, exposure = self._release, self.exposures[site]
        if target is None or exposure is Exposure.NEVER_RUNS:
            present = self._facts.find(target).exists if target else None
            return Judgement(release, GateVerdict.OUT_OF_RANGE, present=present)
        found = self._facts.find(target)
        present = found.exists or self._facts.exists(target)
        if present:
            return self._fit(site, target)
        if site.how == "module":
            message = f"{release} has no {target}, so this provides it"
            return Judgement(release, GateVerdict.OK, message, present)
        if site.kind == "import" and rules.is_added(target, self._provided):
            return Judgement(release, GateVerdict.OK, "the plugin provides it", present)
        if present is None:
            return Judgement(release, GateVerdict.UNKNOWN, found.doubt)
        if self._may_be_installed(site, target):
            message = f"{release} has no {target.module}, but the plugin may put it in sys.modules"
            return Judgement(release, GateVerdict.UNKNOWN, message, present)
        return self._missing(site, target)

    def _may_be_installed(self, site: Site, target: Target) -> bool:
        """The plugin fills ``sys.modules`` under computed names, and spells this one somewhere."""
        if self._facts.exists(Target(target.module)):
            return False
        others = [scan for scan in self._root.scans if scan.module is not site.module]
        spellings = [f'"{target.module}"', f"'{target.module}'"]
        is_spelt = any(spelling in scan.module.text for scan in others for spelling in spellings)
        return is_spelt and any(scan.installs_unnamed_modules for scan in self._root.scans)

    def _missing(self, site: Site, target: Target) -> Judgement:
        message = f"{self._release} has no {target}"
        if self.exposures[site] is Exposure.HANDLED:
            message += ", and the code allows for that"
            return Judgement(self._release, GateVerdict.OUT_OF_RANGE, message, present=False)
        holder = Target(target.module, target.owner_path)
        adds = str(target) in self._provided and bool(self._facts.exists(holder))
        message = with_hint(message, self._facts.hint(target))
        return self._trouble(site, message, certain=True)._replace(present=False, adds=adds)

    def _fit(self, site: Site, target: Target) -> Judgement:
        """Whether the function that a site installs takes the calls and finds what it reads."""
        plugin, facts = self._root.plugin.facts, self._facts
        new = node_routine(site.function, site.module.path) if site.function else None
        if site.source and plugin.covers(site.source):
            new = routine_of(plugin.resolver, plugin.find(site.source), with_code=True)
        if new is None:
            return Judgement(self._release, GateVerdict.OK, present=True)
        original = routine_of(facts.resolver, facts.find(target))
        candidate = rules.Candidate(target, str(self._release), new, original, facts.owner(target))
        findings = [
            *rules.check_signature(candidate),
            *rules.check_attributes(
                candidate, self._provided, lambda: [site.module.code], candidate.subject
            ),
        ]
        if not findings:
            return Judgement(self._release, GateVerdict.OK, present=True)
        certain = [finding for finding in findings if finding.certain]
        message = "; ".join(finding.message for finding in certain or findings)
        return self._trouble(site, message, bool(certain))._replace(present=True)

    def _trouble(self, site: Site, message: str, certain: bool) -> Judgement:
        if self.exposures[site] is Exposure.MAY_FAIL:
            message += " (under a condition that cannot be decided)"
            certain = False
        return Judgement(
            self._release, GateVerdict.BROKEN if certain else GateVerdict.UNKNOWN, message
        )
