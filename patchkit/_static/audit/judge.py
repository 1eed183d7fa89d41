"""Gives each import and each hand-made patch a verdict for one release."""

from __future__ import annotations

import ast
import copy
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from patchkit._checks import rules
from patchkit._checks.facts import Routine
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.signatures import Mismatches
from patchkit._checks.subclasses import Override
from patchkit._declare import Host, Patch, Target, in_range
from patchkit._static.audit.additions import blind_writes
from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import Judgement
from patchkit._static.gate.results import GateVerdict
from patchkit._static.inference.frames import Frame
from patchkit._static.inference.values import Method, is_class, is_function
from patchkit._static.parsing.syntax import Function, dotted, last_name
from patchkit._static.plugin.reach import (
    Error,
    Exposure,
    Reach,
    entry_points,
    exposure_of,
)
from patchkit._static.plugin.sites import Site, Unit
from patchkit._static.sources import Release
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts, body_of
from patchkit._static.symbols.lookups import Defined, Lookup
from patchkit._static.symbols.others import OtherPackage, OtherPackages
from patchkit._static.uses.context import AuditContext
from patchkit._static.uses.guards import Branches
from patchkit._static.uses.host_calls import (
    NO_CALL_FAILS,
    HostCalls,
    calls_of_function,
    calls_of_method,
    would_fail,
)
from patchkit._static.uses.overrides import always_calls, only_raises
from patchkit._static.uses.results import result_misfit
from patchkit._static.uses.rules import CheckResult, Problem

_FORMS = (["classmethod"], ["property"], ["staticmethod"])


class Judge:
    """Judges the imports and patches of one import root against one release."""

    def __init__(
        self,
        root: ImportRoot,
        release: Release,
        facts: SourceFacts,
        patches: Sequence[Patch],
        others: OtherPackages,
        with_drift: bool,
    ) -> None:
        self._root, self._release, self._facts, self._others = root, release, facts, others
        host = Host(release.host, release.version)
        self.context = AuditContext(root.plugin, root.scans, host, facts, with_drift)
        self.context.added |= {t.name for p in patches if p.change.adds_name for t in p.targets}
        self.reach = Reach(root.plugin, facts, Branches(self.context).exposure)
        self.exposure_at = self.reach.exposures(self._starts(patches))
        self.sites = [site for scan in root.scans for site in (*scan.sites, *scan.foreign_patches)]
        self._values = {site: self._value(site) for site in self.sites if site.kind == "patch"}
        # Record the patches before any guard is decided, since inference caches its results.
        for site, value in self._values.items():
            if facts.covers(site.target):
                self.context.install(value and value.node, self.target_of(site) or site.target)
        running = [site for site in self.sites if self._exposure(site, None)]
        self.context.patched &= {
            ".".join((self.target_of(s) or s.target).path[-2:])
            for s in running
            if s.kind == "patch"
        }
        self._provided = {str(self.target_of(site)) for site in blind_writes(running)}
        self._provided |= {str(patch.targets[0]) for patch in patches if patch.change.adds_module}

    def _exposure(self, site: Site, error: Error) -> Exposure:
        return min(self.reach.of_site(site, error), self.exposure_at(site.unit, error))

    def _value(self, site: Site) -> Defined | None:
        """The function or class of the plugin that a patch installs."""
        node, resolver = site.value, self.context.resolver
        if isinstance(node, ast.Call) and dotted(node.func) in _FORMS and node.args:
            node = node.args[0]
        module = resolver.view(site.module)
        if site.function or not (node and dotted(node)):
            return Defined(module, site.function) if site.function else None
        values = self.context.inference.of(module, site.frame, node)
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

    def outcome(self, site: Site, target: Target | None) -> tuple[Judgement, CheckResult | None]:
        """The verdict on the name, and for a patch whose target is there, how its value fits."""
        release, source = self._release, self._source(site.target)
        if target is None or self._exposure(site, None) is Exposure.NEVER_RUNS:
            present = source.facts.find(target).exists if source and target else None
            return Judgement(release, GateVerdict.OUT_OF_RANGE, present=present), None
        if source is None:
            package = target.module.partition(".")[0]
            finding = Finding(
                Kind.MISSING_TARGET, "{subject} is not installed here", package, certain=False
            )
            return Judgement(release, GateVerdict.UNKNOWN, (finding,)), None
        found = source.facts.find(target)
        present = found.exists or source.facts.exists(target)
        if not present:
            return self._absent(site, target, source, found, present), None
        home = next((thing for thing in found.things if isinstance(thing, Defined)), None)
        declaration = home and self.context.declaration(home)
        outcome = Judgement(
            release,
            GateVerdict.OK,
            present=True,
            cause=_home(found, target),
            declaration=declaration,
        )
        return outcome, self._fit(site, target, source, found) if site.kind == "patch" else None

    def fit_exposure(self, site: Site) -> Exposure:
        """The exposure of a patch whose value does not fit.

        Such a value fails later, when it is used, so a ``try`` around the patch does not help.
        """
        own = self.reach.of_guards(site.module, site.guards, None)
        return min(own, self.exposure_at(site.unit, None))

    def _absent(
        self, site: Site, target: Target, source: OtherPackage, found: Lookup, present: bool | None
    ) -> Judgement:
        def judged(verdict: GateVerdict, wording: str, **fields: Any) -> Judgement:
            finding = Finding(Kind.MISSING_TARGET, wording, target, host=source.label, **fields)
            return Judgement(
                self._release,
                verdict,
                (finding,),
                present,
                problems=frozenset({(verdict, present)}),
            )

        facts, lacks = source.facts, "{host} has no {subject}"
        if site.how == "module":
            return judged(GateVerdict.OK, lacks + ", so this provides it")
        if site.kind == "import" and rules.is_added(target, self._provided):
            return judged(GateVerdict.OK, "the plugin provides it")
        if present is None and not self._has_vanished(target):
            cause = found.doubt or "its class may be given attributes at run time"
            return judged(
                GateVerdict.UNKNOWN,
                "the source of {host} does not settle {subject}: {found}",
                found=cause,
            )
        if self._may_be_installed(site, target, facts):
            wording = "{host} has no {found}, but the plugin may put it in sys.modules"
            return judged(GateVerdict.UNKNOWN, wording, found=target.module)
        adds = str(target) in self._provided and bool(
            facts.exists(Target(target.module, target.owner_path))
        )
        # To assign to a name that is missing raises nothing.
        exposure = self._exposure(
            site, None if adds and site.kind == "patch" else self.reach.error_at(site)
        )
        if exposure is Exposure.HANDLED:
            return judged(GateVerdict.OK, lacks).under(exposure)._replace(present=False)
        # Only one version of another package is seen, so nothing shows that it ever had the name.
        verdict = GateVerdict.BROKEN if facts is self._facts or not adds else GateVerdict.UNKNOWN
        if site.how == "fallback":
            lacks += ", so the name is None here"
        outcome = judged(verdict, lacks, hint=facts.hint(target)).under(exposure)
        return outcome._replace(present=False, adds=adds, cause=facts.first_missing(target))

    def _has_vanished(self, target: Target) -> bool:
        """Whether an older release defined the method, and this one never mentions its name."""
        olders = self._facts.older() if len(target.path) > 1 and not target.is_entry else ()
        was_there = any(any(map(is_function, older.find(target).things)) for older in olders)
        return was_there and not self.context.texts_with(target.name)

    def _may_be_installed(self, site: Site, target: Target, facts: SourceFacts) -> bool:
        """Whether the plugin may put the missing module in ``sys.modules`` itself.

        It may if it fills ``sys.modules`` under computed names, and has this name in a string.
        """
        if facts.exists(Target(target.module)):
            return False
        others = [scan for scan in self._root.scans if scan.module is not site.module]
        spellings = [f'"{target.module}"', f"'{target.module}'"]
        is_spelt = any(spelling in scan.module.text for scan in others for spelling in spellings)
        return is_spelt and any(scan.installs_unnamed_modules for scan in self._root.scans)

    def _fit(self, site: Site, target: Target, source: OtherPackage, found: Lookup) -> CheckResult:
        """Whether the function that a site installs takes the calls and finds what it reads."""
        facts, value, context = source.facts, self._values.get(site), self.context
        result = CheckResult(target, body=self._replaced_code(site, found, value))
        if value is None or (new := self._routine(site, value)) is None:
            return result
        original = routine_of(facts.resolver, found)
        candidate = rules.Candidate(target, source.label, new, original, facts.owner(target))
        problems: dict[Hashable, Problem] = {}
        for finding in rules.check_signature(candidate):
            fails = self._would_fail(candidate) if facts is self._facts else True
            finding = finding._replace(
                certain=finding.certain and bool(fails), remark=NO_CALL_FAILS[fails]
            )
            assert isinstance(finding.found, Mismatches)
            problems |= {each[:2]: Problem(finding, bool(fails)) for each in finding.found}
        # The attribute rule follows the methods of an overlay, and knows its own members.
        homes = [] if site.is_overlaid else [site.module, value.module]
        for finding in (
            rules.check_attributes(
                candidate, self._provided, lambda: [m.code for m in homes], candidate.subject
            )
            if homes
            else ()
        ):
            problems[finding.subject] = Problem(finding)
        theirs = next(filter(is_function, found.things), None)
        is_pair = theirs and is_function(value) and facts is self._facts
        if (
            theirs
            and is_pair
            and (misfit := result_misfit(context, target.qualname, value, theirs))
        ):
            problems["result"] = Problem(misfit, is_common=True)
        return result._replace(problems=problems)

    def _would_fail(self, candidate: rules.Candidate) -> bool | None:
        target, original, context = candidate.target, candidate.original, self.context
        if not (original and original.signature and candidate.new.signature):
            return True
        calls = HostCalls([], is_complete=False)
        owner = self._facts.resolver.lookup(target.module, target.owner_path).only_class()
        if owner and not target.is_entry:
            calls = calls_of_method(context, target.name, context.inference.mro(owner))
        elif len(target.path) == 1 and not target.is_entry:
            calls = calls_of_function(context, target)
        return would_fail(
            context, Override(target.qualname, candidate.new, original), candidate.supplied, calls
        )

    def _routine(self, site: Site, value: Defined) -> Routine | None:
        if site.decorator and isinstance(value.node, Function):
            node = copy.copy(value.node)  # as the helper gets it, with only the decorators below
            node.decorator_list = node.decorator_list[
                node.decorator_list.index(site.decorator) + 1 :
            ]
            value = value._replace(node=node)
        new = routine_of(self.context.resolver, Lookup(True, (value,)), with_code=True)
        if new and isinstance(site.value, ast.Call):
            return new._replace(form=dotted(site.value.func)[0])  # type: ignore[arg-type]
        return new

    def _replaced_code(self, site: Site, found: Lookup, value: Defined | None) -> str:
        """The host's code that no longer runs.

        There is none for a subclass, whose overrides are sites of their own, nor for a function
        that always calls the original.
        """
        parts = [thing for thing in found.things if is_class(thing) or is_function(thing)]
        if not (parts and self.context.with_drift):
            return ""
        inference, nodes = self.context.inference, [part.node for part in parts]
        if is_class(value) and any(base.node in nodes for base in inference.mro(value)):
            return ""
        if value and isinstance(value.node, Function):
            frame = self._frames.get(value.node)

            def is_original(callee: ast.expr) -> bool:
                # An original that is saved on the host's class is recognised only by its name.
                is_named = "orig" in last_name(callee).lower() and site.target.name.strip(
                    "_"
                ) in last_name(callee)
                values = inference.of(value.module, frame, callee)
                return is_named or any(
                    getattr(v.function if isinstance(v, Method) else v, "node", None) in nodes
                    for v in values
                )

            if only_raises(value.node) or always_calls(value.node, is_original):
                return ""
        return body_of(parts).text

    @cached_property
    def _frames(self) -> dict[ast.AST, Frame]:
        frames = (use.frame for scan in self._root.scans for use in scan.uses)
        return {frame.node: frame for frame in frames if frame}


def _home(found: Lookup, target: Target) -> Target:
    first = next(iter(found.things), None)
    is_named = len(target.path) == 1 and not target.is_entry
    if is_named and isinstance(first, Defined):
        return Target(first.module.name, (getattr(first.node, "name", target.name),))
    return target
