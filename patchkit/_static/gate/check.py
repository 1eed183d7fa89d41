"""Runs the rules on every patch of a set, with facts from each release's source."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from patchkit._checks import rules
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.fit import Fit, ValueFacts, facts_of
from patchkit._checks.hints import with_hint
from patchkit._declare import Host, Patch, PatchSet, Ref, Target, in_range
from patchkit._static.files.lockfile import Lock
from patchkit._static.gate.drift import Drift, lacks_review
from patchkit._static.gate.overlaps import Claim, overlaps
from patchkit._static.gate.replacements import ReplacementReader
from patchkit._static.gate.results import Matrix, Result
from patchkit._static.sources import Release, Say
from patchkit._static.symbols.bodies import bodies_of, functions_of
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined
from patchkit._static.symbols.releases import host_packages, read


def check_set(patch_set: PatchSet, releases: list[Release], lock: Lock, say: Say) -> Matrix:
    replacements, drift = ReplacementReader(host_packages(releases)), Drift(releases, say)
    rows: dict[str, list[Result]] = {patch.id: [] for patch in patch_set}
    unreviewed = set()
    for release in releases:
        with read(release) as facts:
            checker = _Checker(patch_set, release, facts, replacements)
            found = {patch: checker.check(patch) for patch in patch_set.ordered}
            for patch in patch_set:
                records = lock.records(patch_set.name, patch.id)
                findings = [*found[patch], *overlaps(patch, checker.claims, str(release))]
                if not any(finding.kind is Kind.OBSOLETE for finding in findings):
                    findings += drift.check(patch, records, release, facts, checker.applies(patch))
                is_locked = patch_set.name in lock.sets and checker.applies(patch)
                if is_locked and lacks_review(patch, records, facts):
                    unreviewed.add(patch.id)
                rows[patch.id].append(Result(patch, release, tuple(findings)))
    if unreviewed:
        say(
            f"warning: the lock file lacks records for {', '.join(sorted(unreviewed))}, so drift "
            "there is not judged; `patchkit lock` adds them"
        )
    return Matrix(patch_set, releases, rows)


class _Checker:
    """Checks patches against one release."""

    def __init__(
        self,
        patch_set: PatchSet,
        release: Release,
        facts: SourceFacts,
        replacements: ReplacementReader,
    ) -> None:
        self._release, self._facts, self._replacements = release, facts, replacements
        self._has_edits = any(patch.change.edits_body for patch in patch_set)
        self.claims: dict[Patch, list[Claim]] = {}
        """The bodies that the patches checked so far change or replace."""

        self._adders = [
            patch for patch in patch_set if patch.change.adds_target and self.applies(patch)
        ]

    def applies(self, patch: Patch) -> bool:
        return in_range(patch.versions, self._release.version) is not False

    def check(self, patch: Patch) -> list[Finding]:
        added = {str(t) for other in self._adders if other is not patch for t in other.targets}
        target, problem = self._place(patch, added)
        if patch.change.adds_target and target and self._facts.find(target).exists:
            message = f"{self._release} has {target} itself, so the patch is skipped there"
            return [Finding(Kind.OBSOLETE, message)]
        findings = [problem] if problem else []
        # Out of range, the only question is whether anything at all stands in the way.
        if self.applies(patch) or not findings:
            findings += self._check_fit(patch, target, added)
        return findings

    def _place(self, patch: Patch, added: Collection[str]) -> tuple[Target | None, Finding | None]:
        """The first of the patch's targets that it could land on, and any trouble in finding it."""
        if patch.change.adds_module:
            return patch.targets[0], None
        doubt, adds = None, patch.change.adds_name
        slots = [Target(t.module, t.owner_path) if adds else t for t in patch.targets]
        for target, slot in zip(patch.targets, slots, strict=True):
            found = self._facts.find(slot)
            if found.exists or rules.is_added(slot, added):
                return target, None
            if found.exists is None and doubt is None:
                message = f"the source of {self._release} does not settle {slot}: {found.doubt}"
                if not self._facts.covers(slot):
                    package = slot.module.partition(".")[0]
                    message = f"the target is in {package}, so only the engine can check it"
                doubt = target, Finding(Kind.MISSING_TARGET, message, certain=False)
        if doubt:
            return doubt
        message = f"{self._release} has no {' or '.join(map(str, slots))}"
        hint = self._facts.hint(slots[0]) if self.applies(patch) else ""
        return None, Finding(Kind.MISSING_TARGET, with_hint(message, hint))

    def _check_fit(
        self, patch: Patch, target: Target | None, added: Collection[str]
    ) -> Iterator[Finding]:
        facts, label = self._facts, str(self._release)
        host = Host(self._release.host, self._release.version)
        named = {
            symbol: self._replacements.read(symbol, host, facts, added)
            for symbol in patch.change.references
        }

        def read_value(value: object) -> ValueFacts:
            return named[value.symbol].value if isinstance(value, Ref) else facts_of(value)

        if target:
            fit = Fit(
                target,
                label,
                original=lambda: routine_of(facts.resolver, facts.find(target)),
                owner=lambda: facts.owner(target),
                bodies=lambda: bodies_of(facts, target, label, added),
                added=added,
                read=read_value,
            )
            patch.change.check(fit)
            yield from fit.findings
            if self._has_edits and self.applies(patch):
                self.claims[patch] = list(self._claims(patch, target, fit))
        if patch._during:
            yield from self._check_during(patch, added)
        yield from rules.check_uses(patch.used_targets, facts, added, label)
        for replacement in named.values():
            yield from replacement.findings

    def _claims(self, patch: Patch, target: Target, fit: Fit) -> Iterator[Claim]:
        for definition, placed in fit.rewrites:
            yield Claim((definition.filename, definition.node.lineno), placed)
        if patch.change.discards_original:
            found = list(functions_of(self._facts, target, str(self._release)))
            # One that replaces an inherited method leaves the base's body to the other heirs.
            if not any(isinstance(f, Finding) and f.certain for f in found):
                for function in (f for f in found if isinstance(f, Defined)):
                    yield Claim((function.module.path, getattr(function.node, "lineno", 0)), None)

    def _check_during(self, patch: Patch, added: Collection[str]) -> Iterator[Finding]:
        facts, label = self._facts, str(self._release)
        problems = list(rules.check_uses([patch._during], facts, added, label, "runs during"))
        yield from problems
        if place := next((p for p in patch._during if not problems and facts.exists(p)), None):
            yield from (f for f in functions_of(facts, place, label) if isinstance(f, Finding))
