"""``patchkit check``: what a host release would break."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

from patchkit._cli.options import (
    add_against,
    add_fail_on,
    add_lock,
    exit_status,
    sets_of_one_host,
)
from patchkit._cli.output import print_json, say
from patchkit._declare import PatchSet
from patchkit._errors import UsageError
from patchkit._static.files.lockfile import Lock, read_lock
from patchkit._static.gate.advice import advise
from patchkit._static.gate.check import check_set
from patchkit._static.gate.results import Matrix, Result
from patchkit._static.report import github, html, markdown, terminal
from patchkit._static.sources import find_releases

_RENDERERS: dict[str, Callable[[Sequence[Matrix]], str]] = {
    "text": lambda matrices: "\n\n".join(map(terminal.render, matrices)),
    "markdown": markdown.render,
    "html": html.render,
    "github": lambda matrices: "\n\n".join(map(github.render, matrices)),
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add_against(parser)
    add_lock(parser)
    add_fail_on(parser)
    parser.add_argument(
        "--format",
        choices=list(_RENDERERS),
        default="text",
        help="what to print; github gives workflow annotations (default: text)",
    )


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    if args.json and args.format != "text":
        raise UsageError("--json and --format exclude each other")
    locks = {patch_set: _lock(patch_set, args) for patch_set in sets_of_one_host(args)}
    releases = find_releases(args.against, next(iter(locks)).host, say)
    matrices = [check_set(patch_set, releases, lock, say) for patch_set, lock in locks.items()]
    if args.json:
        _print_json(matrices)
    else:
        print(_RENDERERS[args.format](matrices))
    return exit_status(args, (result.verdict for matrix in matrices for result in matrix.results))


def _lock(patch_set: PatchSet, args: argparse.Namespace) -> Lock:
    path = args.lock or patch_set.lock_path
    if args.lock and not args.lock.exists():
        raise UsageError(f"the lock file {path} does not exist; `patchkit lock` writes it")
    lock = read_lock(path) if path else Lock()
    if path and patch_set.name not in lock.sets:
        say(f"warning: {path} records nothing for the set {patch_set.name}, so drift is not judged")
    return lock


def _print_json(matrices: Sequence[Matrix]) -> None:
    print_json(
        results=[_entry(m.patch_set, result) for m in matrices for result in m.results],
        advice=[{**a._asdict(), "set": m.patch_set.name} for m in matrices for a in advise(m)],
    )


def _entry(patch_set: PatchSet, result: Result) -> dict[str, object]:
    return {
        "id": result.patch.id,
        "set": patch_set.name,
        "version": result.release.label,
        "verdict": result.verdict,
        "findings": [
            {"kind": finding.kind, "message": f"{finding.message}\n{finding.diff}".rstrip()}
            for finding in result.findings
        ],
        "doubts": result.doubts,
        "waived": [
            {"kind": f.kind, "message": f.message, "reason": result.patch.waive[f.kind]}
            for f in result.waived
        ],
    }
