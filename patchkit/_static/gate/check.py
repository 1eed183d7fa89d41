"""Runs the rules on every patch of a set, with facts from each release's source."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from patchkit._checks import rules
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.fit import Fit, ValueFacts, facts_of
from patchkit._declare import Host, Patch, PatchSet, Ref, Target, in_range
from patchkit._static.files.lockfile import Lock
from patchkit._static.gate.drift import Drift, lacks_review
from patchkit._static.gate.installed_code import InstalledCode, package_of
from patchkit._static.gate.overlaps import Claim, overlaps, slot_of
from patchkit._static.gate.refusals import entry_refusals, refusals
from patchkit._static.gate.replacements import ReplacementReader
from patchkit._static.gate.results import Matrix, Result
from patchkit._static.sources import Release, Say
from patchkit._static.symbols.bodies import bodies_of, functions_of
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined
from patchkit._static.symbols.others import OtherPackage, OtherPackages
from patchkit._static.symbols.releases import host_packages, read
from patchkit._static.uses.subclasses import is_abstract


def check_set(patch_set: PatchSet, releases: list[Release], lock: Lock, say: Say) -> Matrix:
    """Check every patch of a set against each release."""
    code = InstalledCode(patch_set, host_packages(releases), len(releases))
    drift, others = Drift(releases, say), OtherPackages(say)
    seen: dict[Patch, list[list[Finding]]] = {patch: [] for patch in patch_set}
    unreviewed = set()
    for column, release in enumerate(releases):
        with read(release, releases[:column]) as facts:
            checker = _Checker(patch_set, release, facts, code, others)
            found = {patch: checker.check(patch) for patch in patch_set.ordered}
            standing = {p: claims for p, claims in checker.claims.items() if _applies(p, found[p])}
            clashes = overlaps(standing, str(release))
            for patch in patch_set:
                records = lock.records(patch_set.name, patch.id)
                findings = [*found[patch], *clashes.get(patch, ())]
                if not any(finding.kind is Kind.OBSOLETE for finding in findings):
                    findings += drift.check(patch, records, release, facts, checker.applies(patch))
                is_locked = patch_set.name in lock.sets and checker.applies(patch)
                if is_locked and lacks_review(patch, records, facts):
                    unreviewed.add(patch.id)
                seen[patch].append(findings)
    for (patch, column), more in code.conclude().items():
        if not any(finding.kind is Kind.OBSOLETE for finding in seen[patch][column]):
            seen[patch][column] += [f for f in more if not _repeats(f, seen[patch][column])]
    rows = {
        patch.id: [Result(patch, r, tuple(found)) for r, found in zip(releases, row, strict=True)]
        for patch, row in seen.items()
    }
    if unreviewed:
        say(
            f"warning: the lock file lacks records for {', '.join(sorted(unreviewed))}, so drift "
            "there is not judged; `patchkit lock` adds them"
        )
    return Matrix(patch_set, releases, rows)


def _applies(patch: Patch, findings: list[Finding]) -> bool:
    return not any(finding.certain and not finding.is_waived_by(patch) for finding in findings)


def _repeats(finding: Finding, known: list[Finding]) -> bool:
    """Whether a rule that the engine also runs has reported the same, under the kind it waives."""
    kind = Kind.MISSING_ATTRIBUTE if finding.kind is Kind.ATTRIBUTE else finding.kind
    alike = (other for other in known if other.kind is kind and other.certain >= finding.certain)
    return any(finding.subjects <= other.subjects for other in alike)


class _Checker:
    """Checks patches against one release."""

    def __init__(
        self,
        patch_set: PatchSet,
        release: Release,
        facts: SourceFacts,
        code: InstalledCode,
        others: OtherPackages,
    ) -> None:
        self._release, self._facts, self._code, self._others = release, facts, code, others
        self._replacements = ReplacementReader(code, Host(release.host, release.version), facts)
        self._has_edits = any(patch.change.edits_body for patch in patch_set)
        self.claims: dict[Patch, list[Claim]] = {}
        """The places and bodies that the patches checked so far take."""

        self._adders = [
            patch for patch in patch_set if patch.change.adds_target and self.applies(patch)
        ]

    def applies(self, patch: Patch) -> bool:
        return in_range(patch.versions, self._release.version) is not False

    def check(self, patch: Patch) -> list[Finding]:
        added = {str(t) for other in self._adders if other is not patch for t in other.targets}
        target, problem = self._place(patch, added)
        if patch.change.adds_target and target and self._source(target).facts.find(target).exists:
            label = self._source(target).label
            wording = "{host} has {subject} itself, so the patch is skipped there"
            return [Finding(Kind.OBSOLETE, wording, target, host=label)]
        findings = [problem] if problem else []
        # Out of range, the only question is whether anything at all stands in the way.
        if self.applies(patch) or not findings:
            findings += self._check_fit(patch, target, added) if target else ()
            findings += self._check_needs(patch, added)
        return findings

    def _source(self, symbol: Target) -> OtherPackage:
        other = None if self._facts.covers(symbol) else self._others.holding(symbol)
        return other or OtherPackage(str(self._release), self._facts)

    def _place(self, patch: Patch, added: Collection[str]) -> tuple[Target | None, Finding | None]:
        """The first of the patch's targets that it could apply to, and any finding about it."""
        if patch.change.adds_module:
            return patch.targets[0], None
        doubt, adds = None, patch.change.adds_name
        slots = [Target(t.module, t.owner_path) if adds else t for t in patch.targets]
        for target, slot in zip(patch.targets, slots, strict=True):
            label, facts = self._source(slot)
            found = facts.find(slot)
            if found.exists or rules.is_added(slot, added):
                return target, None
            if found.exists is None and doubt is None:
                wording, cause = (
                    "the source of {host} does not settle {subject}: {found}",
                    found.doubt,
                )
                if not facts.covers(slot):
                    wording = "the target is in {found}, so only the engine can check it"
                    cause = package_of(slot)
                finding = Finding(Kind.MISSING_TARGET, wording, slot, found=cause, host=label)
                doubt = target, finding._replace(certain=False)
        if doubt:
            return doubt
        label, facts = self._source(slots[0])
        hint = facts.hint(slots[0]) if self.applies(patch) else ""
        places = " or ".join(map(str, slots))
        return None, Finding(
            Kind.MISSING_TARGET, "{host} has no {subject}", places, host=label, hint=hint
        )

    def _check_fit(self, patch: Patch, target: Target, added: Collection[str]) -> Iterator[Finding]:
        label, facts = self._source(target)

        def read_value(value: object) -> ValueFacts:
            if isinstance(value, Ref):
                return self._replacements.value(value.symbol)
            # Skip the subclass rules: its bases come from the installed host, not this release.
            return facts_of(value, package_of(target))._replace(subclass=None)

        fit = Fit(
            target,
            label,
            original=lambda: routine_of(facts.resolver, facts.find(target)),
            owner=lambda: facts.owner(target),
            bodies=lambda: bodies_of(facts, target, label, added),
            added=added,
            read=read_value,
            is_abstract=lambda: is_abstract(facts, target),
        )
        patch.change.check(fit)
        yield from fit.findings
        if fit.keys:
            yield from entry_refusals(facts, target, label, fit.keys)
        elif not (patch.change.edits_body or patch.change.adds_module):
            yield from refusals(
                facts, target, label, is_hook=fit.is_hook, is_routine=fit.is_routine
            )
        if self.applies(patch):
            self.claims[patch] = list(self._claims(patch, target, fit))

    def _check_needs(self, patch: Patch, added: Collection[str]) -> Iterator[Finding]:
        if patch._during:
            yield from self._check_during(patch, added)
        for places in patch.used_targets:
            label, facts = self._source(places[0])
            yield from rules.check_uses([places], facts, added, label)
        for symbol in patch.change.references:
            yield from self._replacements.absence(symbol)
        for symbol in self._code.symbols(patch):
            yield from self._replacements.missing_imports(symbol, added)

    def _claims(self, patch: Patch, target: Target, fit: Fit) -> Iterator[Claim]:
        label, facts = self._source(target)
        for body, placed in fit.rewrites:
            yield Claim((body.definition.filename, body.definition.node.lineno), placed, body)
        yield Claim(slot_of(facts, patch, target), None, takes_slot=False)
        if patch.change.discards_original or patch.change.adds_module:
            yield Claim(slot_of(facts, patch, target), None)
        if patch.change.discards_original and self._has_edits:
            found = list(functions_of(facts, target, label))
            # One that replaces an inherited method leaves the base's body to the other subclasses.
            if not any(isinstance(f, Finding) and f.certain for f in found):
                for function in (f for f in found if isinstance(f, Defined)):
                    yield Claim((function.module.path, getattr(function.node, "lineno", 0)), None)

    def _check_during(self, patch: Patch, added: Collection[str]) -> Iterator[Finding]:
        label, facts = self._source(patch._during[0])
        problems = list(rules.check_uses([patch._during], facts, added, label, "runs during"))
        yield from problems
        if place := next((p for p in patch._during if not problems and facts.exists(p)), None):
            yield from (f for f in functions_of(facts, place, label) if isinstance(f, Finding))
