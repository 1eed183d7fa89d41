"""``patchkit verify``: run each patch's probe on the installed host, with and without the patch."""

from __future__ import annotations

import argparse
import importlib.util
import textwrap
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from patchkit._cli import probing
from patchkit._cli.options import EXIT_FINDINGS, EXIT_OK, load_sets, select_ids
from patchkit._cli.output import print_json, print_table, say
from patchkit._cli.processes import Died, fork_server
from patchkit._cli.verdicts import Children, PatchVerdict, verify_set
from patchkit._declare import PatchSet
from patchkit._errors import UsageError
from patchkit._plan import find_host
from patchkit._plan.registered import distributions_declaring
from patchkit._static.files.lockfile import read_lock
from patchkit._static.gate.lock import lock_set
from patchkit._static.sources import Release
from patchkit._static.sources.folders import folder_release


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add = parser.add_argument
    add("globs", nargs="*", metavar="GLOB", help="ids or globs of the patches (default: all)")
    add("--accept", action="store_true", help="record this release as reviewed for what is proven")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one run (default: 120)")
    add("--jobs", type=int, default=1, metavar="N", help="runs at the same time (default: 1)")
    add("--show-output", action="store_true", help="show what the runs print on stderr")


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    if not args.timeout > 0:
        raise UsageError(f"--timeout takes a positive number of seconds, not {args.timeout}")
    if args.jobs < 1:
        raise UsageError(f"--jobs takes 1 or more, not {args.jobs}")
    paths = load_sets(args)
    globs = select_ids("GLOB", args.globs, [p.id for s in paths for p in s])
    chosen = {s: [p.id for p in s.ordered if not globs or globs.match(p.id)] for s in paths}
    chosen = {patch_set: ids for patch_set, ids in chosen.items() if ids or not globs}
    releases = {patch_set: _to_accept(patch_set) for patch_set in chosen if args.accept}

    with fork_server([], args.show_output) as server:
        points = _entry_points([paths[s] for s in chosen], Children([server], args.timeout))
    verdicts = {}
    for patch_set, ids in chosen.items():
        with ExitStack() as stack:
            start = partial(fork_server, patch_set.preload, args.show_output)
            servers = [stack.enter_context(start()) for _ in range(args.jobs)]
            children = Children(servers, args.timeout)
            verdicts[patch_set] = verify_set(patch_set, paths[patch_set], ids, children)

    if args.json:
        results = [
            {"id": id, "set": patch_set.name, **found._asdict()}
            for patch_set in verdicts
            for id, found in verdicts[patch_set].items()
        ]
        print_json(results=results, entry_points=points)
    else:
        _print(verdicts, points)
    for patch_set, (release, path) in releases.items():
        _accept(patch_set, verdicts[patch_set], release, path)
    has_failed = any(v.verdict == "failed" for each in verdicts.values() for v in each.values())
    return EXIT_FINDINGS if has_failed or any(point["error"] for point in points) else EXIT_OK


def _entry_points(set_paths: Iterable[str], children: Children) -> list[dict[str, str | None]]:
    distributions = (each for path in set_paths for each in distributions_declaring(path))
    points = sorted(
        {(p.name, p.value, p.group) for each in distributions for p in each.entry_points}
    )
    errors = children.run((partial(probing.load_entry_point, *point), {}) for point in points)
    return [
        {"group": group, "name": name, "error": f"it {e.how}" if isinstance(e, Died) else e}
        for (name, _, group), e in zip(points, errors, strict=True)
    ]


def _to_accept(patch_set: PatchSet) -> tuple[Release, Path]:
    """The installed host's source and the lock file, looked for before the first probe runs."""
    if patch_set.lock_path is None:
        raise UsageError(f"--accept needs a lock file, and the set {patch_set.name} names none")
    read_lock(patch_set.lock_path)
    host = find_host(patch_set)
    spec = importlib.util.find_spec(host.package)
    if place := spec and next(iter(spec.submodule_search_locations or ()), spec.origin):
        return folder_release(Path(place).parent, host.name, host.version), patch_set.lock_path
    with suppress(metadata.PackageNotFoundError):  # its package may have another name
        folder = Path(str(metadata.distribution(host.name).locate_file("")))
        return folder_release(folder, host.name, host.version), patch_set.lock_path
    raise UsageError(f"--accept needs the source of {host.name}, which is not installed")


def _accept(
    patch_set: PatchSet, verdicts: dict[str, PatchVerdict], release: Release, path: Path
) -> None:
    proven = [id for id, found in verdicts.items() if found.verdict == "proven"]
    entries = lock_set(patch_set, [release], path, only=proven) if proven else []
    recorded = {entry.id for entry in entries if entry.outcome in ("new", "changed")}
    say(f"{path}: {release} is now recorded for {', '.join(sorted(recorded)) or 'no more patches'}")


def _print(
    verdicts: dict[PatchSet, dict[str, PatchVerdict]], points: list[dict[str, str | None]]
) -> None:
    for patch_set, found in verdicts.items():
        counts = Counter(each.verdict for each in found.values())
        summary = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
        print(f"Set {patch_set.name} on {find_host(patch_set)}: {summary or 'no patches'}")
        rows = [
            (id, each.verdict, each.message)
            for verdict in ("failed", "unneeded")
            for id, each in found.items()
            if each.verdict == verdict
        ]
        if rows:
            print_table(("patch", "verdict", "why"), rows)
        for verdict in ("proven", "unproven"):
            if ids := ", ".join(id for id, each in found.items() if each.verdict == verdict):
                line = f"{verdict.capitalize()}: {ids}"
                print(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
    broken = [point for point in points if point["error"]]
    print(f"Entry points: {len(points) - len(broken)} of {len(points)} load")
    for point in broken:
        print(f"  {point['name']} in {point['group']}: {point['error']}")
