"""``patchkit lock``: record the upstream bodies that were reviewed."""

from __future__ import annotations

import argparse
from collections import Counter
from itertools import combinations
from pathlib import Path

from patchkit._cli.options import EXIT_FINDINGS, EXIT_OK, add_against, add_lock, sets_of_one_host
from patchkit._cli.output import print_json, print_table, say
from patchkit._declare import PatchSet
from patchkit._errors import UsageError
from patchkit._static.gate.lock import Entry, lock_set
from patchkit._static.sources import find_releases


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add_against(parser)
    add_lock(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    paths = {patch_set: _path(patch_set, args) for patch_set in sets_of_one_host(args)}
    for a, b in combinations(paths, 2):
        if a.name == b.name and paths[a].resolve() == paths[b].resolve():
            raise UsageError(f"two sets are called {a.name}, so they cannot share {paths[a]}")
    releases = find_releases(args.against, next(iter(paths)).host, say)
    locked = {patch_set: lock_set(patch_set, releases, path) for patch_set, path in paths.items()}
    if args.json:
        print_json(symbols=[{**e._asdict(), "set": s.name} for s in locked for e in locked[s]])
    else:
        for patch_set, entries in locked.items():
            _report(entries, paths[patch_set])
    missing = any(e.outcome == "missing" for entries in locked.values() for e in entries)
    return EXIT_FINDINGS if missing else EXIT_OK


def _path(patch_set: PatchSet, args: argparse.Namespace) -> Path:
    path: Path | None = args.lock or patch_set.lock_path
    if path is None:
        raise UsageError(f"the set {patch_set.name} names no lock file; give one with --lock FILE")
    return path


def _report(entries: list[Entry], path: Path) -> None:
    versions: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        if entry.outcome not in ("new", "unchanged"):
            about = f"{entry.symbol}: {entry.reason}" if entry.reason else entry.symbol
            versions.setdefault((entry.id, entry.outcome, about), []).append(entry.version)
    if versions:
        rows = [(id, what, f"{about} ({_spell(v)})") for (id, what, about), v in versions.items()]
        print_table(("patch", "outcome", "symbol"), rows)
    counts = Counter(entry.outcome for entry in entries)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    print(f"{path}: {summary or 'no patch replaces or uses anything in these releases'}")


def _spell(versions: list[str]) -> str:
    if len(versions) <= 3:
        return ", ".join(versions)
    return f"{len(versions)} releases from {versions[0]} to {versions[-1]}"
