"""Gives each import and each hand-made patch a verdict for one release."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from patchkit._checks import rules
from patchkit._checks.facts import Routine
from patchkit._checks.hints import with_hint
from patchkit._declare import Host, Patch, Target, in_range
from patchkit._static.audit.additions import blind_writes
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import Judgement
from patchkit._static.gate.results import GateVerdict
from patchkit._static.inference.values import Method, is_class, is_function
from patchkit._static.parsing.syntax import dotted
from patchkit._static.plugin.reach import UNDECIDED, Exposure, Reach, entry_points, exposure_of
from patchkit._static.plugin.sites import Site, Unit
from patchkit._static.sources import Release
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts, body_of
from patchkit._static.symbols.lookups import Defined, Lookup
from patchkit._static.symbols.others import OtherPackage, OtherPackages
from patchkit._static.uses.scene import Scene

_FORMS = (["classmethod"], ["property"], ["staticmethod"])


class Judge:
    """Judges the sites of one import root against one release."""

    def __init__(
        self,
        root: ImportRoot,
        release: Release,
        facts: SourceFacts,
        patches: Sequence[Patch],
        others: OtherPackages,
        with_bodies: bool,
    ) -> None:
        self._root, self._release, self._facts = root, release, facts
        self._others, self._with_bodies = others, with_bodies
        host = Host(release.host, release.version)
        self.reach = Reach(root.plugin, host, facts)
        self.scene = Scene(root.plugin, root.scans, host, facts)
        self.scene.added |= {t.name for p in patches if p.change.adds_name for t in p.targets}
        self._reached = self.reach.spread(self._starts(patches), strict=False)
        self.exposures = {
            site: min(self.reach.of_site(site), self.exposure_at(site.unit))
            for scan in root.scans
            for site in (*scan.sites, *scan.foreign_patches)
        }
        running = [site for site, exposure in self.exposures.items() if exposure]
        self._provided = {str(self.target_of(site)) for site in blind_writes(running)}
        self._provided |= {str(patch.targets[0]) for patch in patches if patch.change.adds_module}
        self._values = {site: self._value(site) for site in running if site.kind == "patch"}
        for site, value in self._values.items():
            if facts.covers(site.target):
                self.scene.install(value and value.node, self.target_of(site) or site.target)

    def exposure_at(self, unit: Unit) -> Exposure:
        return min(self._reached.get(each, Exposure.FAILS) for each in (unit, Unit(unit.module)))

    def _value(self, site: Site) -> Defined | None:
        """The function or class of the plugin that a patch installs."""
        node, resolver = site.value, self.scene.resolver
        if isinstance(node, ast.Call) and dotted(node.func) in _FORMS and node.args:
            node = node.args[0]
        module = resolver.view(site.module)
        if site.function or not (node and dotted(node)):
            return Defined(module, site.function) if site.function else None
        values = self.scene.inference.of(module, site.frame, node)
        value = values[0].function if len(values) == 1 and isinstance(values[0], Method) else None
        value = value or next((v for v in values[:1] if is_class(v) or is_function(v)), None)
        return value if len(values) == 1 and not resolver.is_hosts(value) else None

    def _source(self, symbol: Target) -> OtherPackage | None:
        if self._facts.covers(symbol):
            return OtherPackage(str(self._release), self._facts)
        return self._others.holding(symbol)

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
        target, source = site.target, self._source(site.target)
        while source and site.kind == "patch" and len(target.path) > 1:
            inner = Target(f"{target.module}.{target.path[0]}", target.path[1:], target.key)
            if not source.facts.is_module(Target(target.module, target.path[:1]), inner.module):
                break
            target = inner
        return target

    def outcome(self, site: Site, target: Target | None) -> Judgement:
        release, source = self._release, self._source(site.target)
        if target is None or self.exposures[site] is Exposure.NEVER_RUNS:
            present = source.facts.find(target).exists if source and target else None
            return Judgement(release, GateVerdict.OUT_OF_RANGE, present=present)
        if source is None:
            package = target.module.partition(".")[0]
            return Judgement(release, GateVerdict.UNKNOWN, f"{package} is not installed here")
        found = source.facts.find(target)
        present = found.exists or source.facts.exists(target)
        if present:
            outcome = self._fit(site, target, source)
            return outcome._replace(present=True, cause=_home(found, target))
        if site.how == "module":
            message = f"{release} has no {target}, so this provides it"
            return Judgement(release, GateVerdict.OK, message, present)
        if site.kind == "import" and rules.is_added(target, self._provided):
            return Judgement(release, GateVerdict.OK, "the plugin provides it", present)
        if present is None and not self._has_vanished(target):
            return Judgement(release, GateVerdict.UNKNOWN, found.doubt)
        if self._may_be_installed(site, target, source.facts):
            message = f"{source.label} has no {target.module}, but the plugin may put it in"
            return Judgement(release, GateVerdict.UNKNOWN, f"{message} sys.modules", present)
        return self._missing(site, target, source)

    def _has_vanished(self, target: Target) -> bool:
        """An older release defined the method, and this one does not even spell its name."""
        olders = self._facts.older() if len(target.path) > 1 and not target.is_entry else ()
        was_there = any(any(map(is_function, older.find(target).things)) for older in olders)
        return was_there and not self.scene.texts_with(target.name)

    def _may_be_installed(self, site: Site, target: Target, facts: SourceFacts) -> bool:
        """The plugin fills ``sys.modules`` under computed names, and spells this one somewhere."""
        if facts.exists(Target(target.module)):
            return False
        others = [scan for scan in self._root.scans if scan.module is not site.module]
        spellings = [f'"{target.module}"', f"'{target.module}'"]
        is_spelt = any(spelling in scan.module.text for scan in others for spelling in spellings)
        return is_spelt and any(scan.installs_unnamed_modules for scan in self._root.scans)

    def _missing(self, site: Site, target: Target, source: OtherPackage) -> Judgement:
        message, facts = f"{source.label} has no {target}", source.facts
        if self.exposures[site] is Exposure.HANDLED:
            message += ", and the code allows for that"
            return Judgement(self._release, GateVerdict.OUT_OF_RANGE, message, present=False)
        holder = Target(target.module, target.owner_path)
        adds = str(target) in self._provided and bool(facts.exists(holder))
        cause = facts.first_missing(target)
        # Other packages do not change from release to release, so nothing says it was ever there.
        certain = facts is self._facts or not adds
        outcome = self._trouble(site, with_hint(message, facts.hint(target)), certain)
        return outcome._replace(present=False, adds=adds, cause=cause, problems=frozenset({"gone"}))

    def _fit(self, site: Site, target: Target, source: OtherPackage) -> Judgement:
        """Whether the function that a site installs takes the calls and finds what it reads."""
        facts, value = source.facts, self._values.get(site)
        found = facts.find(target) if site.kind == "patch" else Lookup(None)
        body = self._replaced_code(found, value) if self._with_bodies else ""
        new = self._routine(site, value)
        if new is None:
            return Judgement(self._release, GateVerdict.OK, body=body)
        original = routine_of(facts.resolver, found)
        candidate = rules.Candidate(target, source.label, new, original, facts.owner(target))
        homes = [site.module, *([value.module] if value else [])]
        findings = [
            *rules.check_signature(candidate),
            *rules.check_attributes(
                candidate, self._provided, lambda: [m.code for m in homes], candidate.subject
            ),
        ]
        if not findings:
            return Judgement(self._release, GateVerdict.OK, body=body)
        certain = [finding for finding in findings if finding.certain]
        message = "; ".join(finding.message for finding in certain or findings)
        general = (finding.message.replace(source.label, "").split(";")[0] for finding in certain)
        clauses = (part for text in general for part in re.split(r": it |,(?: and)? ", text))
        outcome = self._trouble(site, message, bool(certain))
        return outcome._replace(body=body, problems=frozenset(clauses))

    def _routine(self, site: Site, value: Defined | None) -> Routine | None:
        new = value and routine_of(self.scene.resolver, Lookup(True, (value,)), with_code=True)
        if new and isinstance(site.value, ast.Call):
            return new._replace(form=dotted(site.value.func)[0])  # type: ignore[arg-type]
        return new

    def _replaced_code(self, found: Lookup, value: Defined | None) -> str:
        """None of a class that a subclass replaces: its overrides are sites of their own."""
        parts = [thing for thing in found.things if is_class(thing) or is_function(thing)]
        bases = self.scene.inference.lineage(value) if is_class(value) else []
        is_inherited = any(base.node is part.node for base in bases for part in parts)
        return "" if is_inherited else body_of(parts).text

    def _trouble(self, site: Site, message: str, certain: bool) -> Judgement:
        if self.exposures[site] is Exposure.MAY_FAIL:
            message, certain = f"{message} {UNDECIDED}", False
        return Judgement(
            self._release, GateVerdict.BROKEN if certain else GateVerdict.UNKNOWN, message
        )


def _home(found: Lookup, target: Target) -> Target:
    first = next(iter(found.things), None)
    is_named = len(target.path) == 1 and not target.is_entry
    if is_named and isinstance(first, Defined):
        return Target(first.module.name, (getattr(first.node, "name", target.name),))
    return target
