"""``patchkit status``: what is in effect in each live process."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from patchkit import _status_files as files
from patchkit._cli.sets import load_sets
from patchkit._cli.shared import EXIT_FINDINGS, EXIT_OK, print_json, print_table
from patchkit._cli.streams import say
from patchkit._errors import UsageError
from patchkit._runtime.reporting.report import Status


@dataclass(frozen=True)
class _Cell:
    """One patch in one process."""

    pid: int
    role: str
    status: str
    reason: str
    premature: bool


_Rows = dict[tuple[str, str], list[_Cell]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=int, action="append", help="show this process only; may be repeated"
    )


def run(args: argparse.Namespace) -> int:
    reports = _read(args)
    rows: _Rows = defaultdict(list)
    for report in reports:
        for id, state in report.patches.items():
            rows[report.set, id].append(_Cell(report.pid, report.role, **state))
    roles = {report.pid: report.role for report in reports}
    roles |= {report.pid: report.role for report in reports if report.role_is_given}
    disputed = [key for key, cells in rows.items() if _disagree(cells)]
    if args.json:
        print_json(
            processes=[_as_json(pid, role, rows) for pid, role in roles.items()],
            disagreements=[id for _, id in disputed],
        )
    elif reports:
        _print(roles, rows, disputed)
    else:
        print(f"No live process of this user has applied patches (looked in {files.folder()}).")
    troubled = any(_trouble(cells) for cells in rows.values())
    return EXIT_FINDINGS if disputed or troubled else EXIT_OK


def _read(args: argparse.Namespace) -> list[files.Published]:
    try:
        reports = files.read_all(args.complain)
    except OSError as error:
        raise UsageError(f"cannot read the reports: {error}") from error
    if foreign := files.count_foreign():
        say(f"warning: {foreign} of the reports come from other containers; run this inside those")
    if args.sets:
        names = {patch_set.name for patch_set in load_sets(args)}
        reports = [report for report in reports if report.set in names]
    for pid in sorted(set(args.pid or ()) - {report.pid for report in reports}):
        args.complain(f"--pid {pid}: no live process with that id has published a report")
    return sorted((r for r in reports if not args.pid or r.pid in args.pid), key=lambda r: r.pid)


def _disagree(cells: list[_Cell]) -> bool:
    return any(_contradict(one, other) for one, other in combinations(cells, 2))


def _contradict(one: _Cell, other: _Cell) -> bool:
    """Whether two states differ by more than how far each process has got."""
    statuses = {one.status, other.status}
    if len(statuses) == 1 or one.pid == other.pid:
        return False
    if Status.DISABLED in statuses:
        return True
    if one.premature or other.premature:
        return one.role != other.role and _without_rank(one.role) == _without_rank(other.role)
    return Status.PENDING not in statuses


def _without_rank(role: str) -> str:
    return re.sub(r"\d+", "", role)


def _trouble(cells: list[_Cell]) -> list[_Cell]:
    return [cell for cell in cells if cell.status in (Status.FAILED, Status.DISPLACED)]


def _as_json(pid: int, role: str, rows: _Rows) -> dict[str, object]:
    patches = [
        {"id": id, "set": set_name, "status": cell.status, "reason": cell.reason}
        for (set_name, id), cells in rows.items()
        for cell in cells
        if cell.pid == pid
    ]
    return {"pid": pid, "role": role, "patches": patches}


def _print(roles: dict[int, str], rows: _Rows, disputed: list[tuple[str, str]]) -> None:
    several_sets = len({set_name for set_name, _ in rows}) > 1
    table, notes = [], []
    for key, cells in rows.items():
        name = "/".join(key) if several_sets else key[1]
        shown = {cell.pid: "-" if cell.premature else cell.status for cell in cells}
        flag = "<- differs" if key in disputed else ""
        table.append([name, *(shown.get(pid, "-") for pid in roles), flag])
        for cell in cells if flag else _trouble(cells):
            if cell.reason:
                notes.append(f"{name} is {cell.status} in {cell.role} ({cell.pid}): {cell.reason}")
    print_table(["patch", *(f"{role} ({pid})" for pid, role in roles.items()), ""], table)
    if notes:
        print("", *notes, sep="\n")
    if len(roles) > 1:
        print(f"\nThe processes disagree on {len(disputed)}." if disputed else "\nAll agree.")
