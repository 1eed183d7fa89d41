"""``patchkit list``: what would happen here, and why."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict

from patchkit._cli.options import EXIT_OK, load_sets
from patchkit._cli.output import print_json, print_table
from patchkit._cli.planning import Planned, add_host_version_option, plan_sets, selected
from patchkit._plan import Verdict

_MOST_ROWS = 24
"""With more unskipped patches than this, a set is listed by the prefixes of its ids."""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("ids", nargs="*", metavar="ID", help="ids or globs, such as 'moe.*'")
    add_host_version_option(parser)
    parser.add_argument("--targets", action="store_true", help="show targets instead of reasons")
    parser.add_argument("--all", action="store_true", help="give every patch its own row")


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    patch_sets = load_sets(args)
    rows = selected(plan_sets(patch_sets, args.host_version), args.ids)
    if args.json:
        print_json(patches=[row.as_json() for row in rows])
        return EXIT_OK
    by_set = {each: [row for row in rows if row.patch_set is each] for each in patch_sets}
    for index, patch_set in enumerate(each for each in patch_sets if by_set[each] or not args.ids):
        print(end="\n" if index else "")
        _print_set(patch_set.name, by_set[patch_set], args)
    return EXIT_OK


def _print_set(name: str, rows: list[Planned], args: argparse.Namespace) -> None:
    if not rows:
        print(f"Set {name} has no patches.")
        return
    print(f"Set {name} on {rows[0].host}: {_tally(rows)}\n")
    groups: dict[str, list[Planned]] = defaultdict(list)
    for row in rows:
        groups[row.patch.id.partition(".")[0]].append(row)
    rows = [row for group in groups.values() for row in group]
    skipped = [row for row in rows if row.status is Verdict.SKIPPED]
    others = [row for row in rows if row.status is not Verdict.SKIPPED]
    if args.all or args.ids:
        _print_rows(rows, args.targets)
    elif len(others) > _MOST_ROWS and not args.targets and len(groups) < len(others):
        _print_groups(groups)
    else:
        if others:
            _print_rows(others, args.targets)
        if skipped:
            print(end="\n" if others else "")
            _print_by_reason(skipped)


def _tally(rows: list[Planned]) -> str:
    counts = Counter(row.status for row in rows)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _print_groups(groups: dict[str, list[Planned]]) -> None:
    table = []
    for prefix, rows in sorted(groups.items()):
        reasons = {row.reason if row.status is not Verdict.PLANNED else "" for row in rows}
        name = rows[0].patch.id if len(rows) == 1 else f"{prefix}.*"
        table.append([name, _tally(rows), reasons.pop() if len(reasons) == 1 else ""])
    print_table(["patches", "status", "why"], table, fit=True)
    print("\nName ids or globs to see those patches, or pass --all.")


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
        fit=True,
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
        fit=True,
    )
    print("\n--all gives each skipped patch a row.")


def _why(row: Planned) -> str:
    """Why the patch would not simply be applied, or else why it exists."""
    # An unknown version has had its one warning, and need not fill the column.
    is_routine = row.status is Verdict.PLANNED and row.host.release is None
    return " ".join((row.patch.why if is_routine or not row.reason else row.reason).split())
