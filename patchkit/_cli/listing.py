"""``patchkit list``: what would happen here, and why."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict

from patchkit._cli.planning import Planned, add_host_version_option, plan_sets
from patchkit._cli.sets import load_sets
from patchkit._cli.shared import EXIT_OK, print_json, print_table
from patchkit._plan import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    add_host_version_option(parser)
    parser.add_argument("--targets", action="store_true", help="show targets instead of reasons")
    parser.add_argument("--all", action="store_true", help="give each skipped patch its own row")


def run(args: argparse.Namespace) -> int:
    patch_sets = load_sets(args)
    rows = plan_sets(patch_sets, args.host_version)
    if args.json:
        print_json(patches=[row.as_json() for row in rows])
        return EXIT_OK
    for index, patch_set in enumerate(patch_sets):
        if index:
            print()
        _print_set(patch_set.name, [r for r in rows if r.patch_set is patch_set], args)
    return EXIT_OK


def _print_set(name: str, rows: list[Planned], args: argparse.Namespace) -> None:
    if not rows:
        print(f"Set {name} has no patches.")
        return
    counts = Counter(row.status for row in rows)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"Set {name} on {rows[0].host}: {summary}")
    folded = [] if args.all else [row for row in rows if row.status is Verdict.SKIPPED]
    if shown := [row for row in rows if args.all or row.status is not Verdict.SKIPPED]:
        print()
        _print_rows(shown, args.targets)
    if folded:
        print()
        _print_by_reason(folded)


def _print_rows(rows: list[Planned], with_targets: bool) -> None:
    print_table(
        ["id", "phase", "versions", "status", "target" if with_targets else "why"],
        (
            [
                row.patch.id,
                row.patch.phase,
                row.patch.versions or "any",
                row.status,
                " or ".join(map(str, row.patch.targets)) if with_targets else _why(row),
            ]
            for row in rows
        ),
    )


def _print_by_reason(rows: list[Planned]) -> None:
    ids = defaultdict(list)
    for row in rows:
        ids[_why(row)].append(row.patch.id)
    print_table(
        ["skipped", "why"],
        (
            [group[0] if len(group) == 1 else f"{len(group)} patches", reason]
            for reason, group in sorted(ids.items(), key=lambda item: -len(item[1]))
        ),
    )
    print("\n--all gives each skipped patch a row.")


def _why(row: Planned) -> str:
    """Why the patch would not simply land, or else why it exists."""
    # An unknown version has had its one warning, and need not fill the column.
    is_routine = row.status is Verdict.PLANNED and row.host.release is None
    return " ".join((row.patch.why if is_routine or not row.reason else row.reason).split())
