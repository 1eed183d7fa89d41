"""The plan as the commands see it: made without a running host."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from dataclasses import dataclass

from patchkit._cli.options import select_ids
from patchkit._cli.output import foreign_code
from patchkit._declare import Host, Patch, PatchSet, Target
from patchkit._errors import UsageError
from patchkit._plan import Decision, Settings, Verdict, find_host, make_plan
from patchkit._plan.input_warnings import warn_of_doubts


@dataclass(frozen=True)
class Planned:
    """What would happen to one patch here."""

    patch_set: PatchSet
    host: Host
    patch: Patch
    status: Verdict
    reason: str

    def as_json(self) -> dict[str, object]:
        return {
            "id": self.patch.id,
            "set": self.patch_set.name,
            "target": self.patch.target,
            "versions": self.patch.versions,
            "phase": self.patch.phase,
            "status": self.status,
            "reason": self.reason,
        }


def add_host_version_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--host-version``."""
    parser.add_argument(
        "--host-version", metavar="V", help="plan for this release instead of the installed one"
    )


def selected(rows: list[Planned], patterns: list[str]) -> list[Planned]:
    """The rows that the ids and globs match; all of them if there are none."""
    selection = select_ids("ID", patterns, [row.patch.id for row in rows])
    return [row for row in rows if not patterns or selection.match(row.patch.id)]


def plan_sets(patch_sets: Collection[PatchSet], host_version: str | None = None) -> list[Planned]:
    """Plan every patch of the sets, without importing their host."""
    if (
        host_version is not None
        and not any(map(str.isdigit, host_version))
        and host_version != "dev"
    ):
        raise UsageError(f"--host-version takes a version such as 1.2.3, not {host_version!r}")
    settings = Settings.read()
    replaced: dict[tuple[Target, ...], str] = {}
    rows = []
    for patch_set in patch_sets:
        host = find_host(patch_set, host_version)
        with foreign_code():
            warn_of_doubts(patch_set, host, settings, patch_sets)
            plan = make_plan(patch_set, host, settings)
        for patch in patch_set.ordered:
            decision = _with_conflicts(patch, plan[patch.id], replaced)
            rows.append(Planned(patch_set, host, patch, decision.verdict, decision.reason))
    return rows


def _with_conflicts(
    patch: Patch, decision: Decision, replaced: dict[tuple[Target, ...], str]
) -> Decision:
    if decision.verdict is Verdict.FAILED:
        return Decision(Verdict.SKIPPED, f"would fail: {decision.reason}")
    if decision.verdict is Verdict.PLANNED and patch.change.discards_original:
        if patch.targets in replaced:
            rival = replaced[patch.targets]
            return Decision(Verdict.PLANNED, f"fails if {rival} replaces the same target first")
        replaced[patch.targets] = patch.id
    return decision
