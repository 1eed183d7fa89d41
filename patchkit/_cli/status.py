"""``patchkit status``: what is in effect in each live server."""

from __future__ import annotations

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from patchkit import _status_files as files
from patchkit._cli.options import EXIT_FINDINGS, EXIT_OK, load_sets
from patchkit._cli.output import print_json, print_table, print_wrapped, say
from patchkit._errors import UsageError
from patchkit._runtime.reporting.report import Status

_TROUBLE = (Status.FAILED, Status.DISPLACED)
_Key = tuple[str, str]
"""A set's name and a patch's id."""


@dataclass(eq=False)
class Process:
    """A live process, with the reports of all its engines."""

    pid: int
    role: str
    role_is_given: bool
    patches: list[tuple[_Key, files.State]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.role} ({self.pid})"


class Server:
    """Processes that belong together, and so should agree on each patch."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes, self.pid = processes, processes[0].pid
        self.states: dict[_Key, list[tuple[Process, files.State]]] = defaultdict(list)
        for process in processes:
            for key, state in process.patches:
                self.states[key].append((process, state))
        self.disputed = [
            key
            for key, states in self.states.items()
            if any(_contradict(*one, *other) for one, other in combinations(states, 2))
        ]

    @property
    def is_healthy(self) -> bool:
        """Whether the processes agree, and no patch has failed or been displaced."""
        states = (state for each in self.states.values() for _, state in each)
        return not self.disputed and not any(state.status in _TROUBLE for state in states)

    def name_of(self, key: _Key) -> str:
        """A patch's id, after its set's name if there are several sets."""
        return "/".join(key) if len({name for name, _ in self.states}) > 1 else key[1]


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--pid",
        type=int,
        action="append",
        help="show this process only; those that are named are compared with each other",
    )
    parser.add_argument("--all", action="store_true", help="give every patch a row")


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    processes = live_processes(_read(args))
    groups = [processes] if args.pid and processes else _by_server(processes)
    servers = [Server(group) for group in groups]
    if args.json:
        print_json(
            processes=[_as_json(each, server) for server in servers for each in server.processes],
            disagreements=[id for server in servers for _, id in server.disputed],
        )
    elif not servers:
        print(f"No live process of this user has applied patches (looked in {files.folder()}).")
    for index, server in enumerate([] if args.json else servers):
        print(end="\n" if index else "")
        _print(server, args.all)
    return EXIT_OK if all(server.is_healthy for server in servers) else EXIT_FINDINGS


def live_processes(reports: Sequence[files.Published]) -> list[Process]:
    """The reports, gathered by process."""
    found: dict[int, Process] = {}
    for report in sorted(reports, key=lambda report: (report.pid, not report.role_is_given)):
        process = found.setdefault(
            report.pid, Process(report.pid, report.role, report.role_is_given)
        )
        process.patches += [((report.set, id), state) for id, state in report.patches.items()]
    return list(found.values())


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
    return [report for report in reports if not args.pid or report.pid in args.pid]


def _by_server(processes: Sequence[Process]) -> list[list[Process]]:
    """A server is a process with its descendants.

    Workers that torchrun or Ray starts have no such parent. They are one server if each has a role
    of its own; two servers that were started from one shell have the same roles.
    """
    by_pid = {process.pid: process for process in processes}
    trees: dict[Process, list[Process]] = defaultdict(list)
    for process in processes:
        above = [by_pid[pid] for pid in files.ancestors(process.pid) if pid in by_pid]
        tree = trees[above[-1] if above else process]
        tree.insert(len(tree) if above else 0, process)
    siblings = defaultdict(list)
    for root in trees:
        is_ranked = root.role_is_given and _without_rank(root.role) != root.role
        siblings[is_ranked and next(files.ancestors(root.pid), None)].append(root)
    servers = []
    for parent, roots in siblings.items():
        is_one = parent and len({root.role for root in roots}) == len(roots)
        groups = [trees[root] for root in roots]
        servers += [[each for group in groups for each in group]] if is_one else groups
    return sorted(servers, key=lambda server: server[0].pid)


def _contradict(one: Process, mine: files.State, other: Process, theirs: files.State) -> bool:
    """Whether two states differ by more than how far each process has got."""
    statuses = {mine.status, theirs.status}
    if len(statuses) == 1 or one is other:
        return False
    if Status.DISABLED in statuses:
        return True
    if mine.premature or theirs.premature:
        return one.role != other.role and _without_rank(one.role) == _without_rank(other.role)
    return Status.PENDING not in statuses


def _without_rank(role: str) -> str:
    return re.sub(r"\d+", "", role)


def _as_json(process: Process, server: Server) -> dict[str, object]:
    patches = [
        {"id": id, "set": name, "status": s.status, "reason": s.reason, "warnings": s.warnings}
        for (name, id), s in process.patches
    ]
    return {"pid": process.pid, "role": process.role, "server": server.pid, "patches": patches}


def _print(server: Server, with_table: bool) -> None:
    count, disputed = len(server.processes), len(server.disputed)
    verdict = f"disagree on {disputed}" if disputed else "agree"
    print(
        f"Server {server.pid}: "
        + (f"{count} processes, which {verdict}" if count > 1 else "1 process")
    )
    width = max(len(str(process)) for process in server.processes)
    for process in server.processes:
        counts = Counter(state.status for _, state in process.patches)
        shown = (f"{counts[s]} {s}" for s in Status if counts[s] or s is Status.FAILED)
        print(f"  {process!s:{width}}  {', '.join(shown)}")
    if with_table:
        print()
        print_table(["patch", *map(str, server.processes), ""], _table(server))
    for note in _notes(server):
        print_wrapped(note, indent=2)


def _table(server: Server) -> Iterator[list[str]]:
    for key, states in server.states.items():
        shown = {process: "-" if state.premature else state.status for process, state in states}
        flag = "<- differs" if key in server.disputed else ""
        yield [server.name_of(key), *(shown.get(each, "-") for each in server.processes), flag]


def _notes(server: Server) -> Iterator[str]:
    """A line for each thing that needs attention, with all the patches of which it holds."""
    notes: dict[str, list[str]] = defaultdict(list)
    for key, states in server.states.items():
        holders: dict[tuple[str, str], list[str]] = defaultdict(list)
        is_switched = any(state.status == Status.DISABLED for _, state in states)
        for process, state in states:
            is_party = key in server.disputed and not (is_switched and state.premature)
            if is_party or state.status in (*_TROUBLE, Status.DISABLED):
                holders[state.status, state.reason].append(str(process))
            for warning in state.warnings:
                holders["warning", warning].append(str(process))
        flag = "differs, " if key in server.disputed else ""
        for (status, reason), processes in holders.items():
            is_all = len(processes) == len(server.processes)
            where = "" if is_all else f" in {', '.join(processes)}"
            notes[f"{flag}{status}{where}: {reason}".removesuffix(": ")].append(server.name_of(key))
    return (f"{', '.join(names)}: {note}" for note, names in notes.items())
