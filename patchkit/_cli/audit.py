"""``patchkit audit``: the upgrade gate for code that does not use patchkit."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from patchkit._cli.against import add_against, typed_path
from patchkit._cli.sets import load_sets, loadable_sets
from patchkit._cli.shared import EXIT_FINDINGS, EXIT_OK, print_json
from patchkit._cli.streams import say
from patchkit._declare import Patch
from patchkit._errors import UsageError
from patchkit._static.audit.emit import declarations
from patchkit._static.audit.judge import audit
from patchkit._static.audit.project import scan_project
from patchkit._static.audit.rows import Judgement, Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.report.cells import tally
from patchkit._static.report.github import annotation
from patchkit._static.report.terminal import paint
from patchkit._static.sources import Release, find_releases
from patchkit._static.symbols.releases import host_packages

_STDOUT = "-"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", type=typed_path, metavar="DIR", help="the plugin's folder, or its wheel"
    )
    parser.add_argument("--host", required=True, help="the distribution that the plugin extends")
    add_against(parser)
    parser.add_argument(
        "--format",
        choices=["text", "github"],
        default="text",
        help="what to print; github gives workflow annotations (default: text)",
    )
    parser.add_argument("--all", action="store_true", help="also list the sites that are fine")
    parser.add_argument(
        "--emit",
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="write starter declarations to a new file, or print them instead of the report",
    )


def run(args: argparse.Namespace) -> int:
    if sum([args.json, args.format != "text", args.emit == _STDOUT]) > 1:
        raise UsageError("only one of --json, --format and --emit without a file can have stdout")
    if not args.dir.exists():
        raise UsageError(f"{args.dir} does not exist")
    releases = find_releases(args.against, args.host, say)
    with ExitStack() as stack:
        roots = scan_project(args.dir, host_packages(releases), stack, say)
        rows = audit(roots, releases, _declared_patches(args))
    if args.emit:
        _emit(rows, args)
    problems = [problem for root in roots for problem in root.problems]
    if args.json:
        print_json(sites=[_entry(r, o) for r in rows for o in r.outcomes], unreadable=problems)
    elif args.emit != _STDOUT:
        lines = _annotations(rows) if args.format == "github" else _text(rows, releases, args.all)
        print("\n".join(lines))
    for problem in problems:
        args.complain(f"{problem}; the file was left out")
    fails = any(outcome.verdict.fails for row in rows for outcome in row.outcomes)
    return EXIT_FINDINGS if fails else EXIT_OK


def _declared_patches(args: argparse.Namespace) -> list[Patch]:
    # An audit needs none, and without one it can only be stricter.
    sets = load_sets(args) if args.sets else loadable_sets(lambda text: say(f"warning: {text}"))
    return [patch for patch_set in sets if patch_set.host == args.host for patch in patch_set]


def _emit(rows: Sequence[Row], args: argparse.Namespace) -> None:
    text = declarations(rows, args.dir.resolve().stem.partition("-")[0], args.host)
    if args.emit == _STDOUT:
        print(text, end="")
        return
    try:
        with typed_path(args.emit).open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {args.emit}: {error.strerror}") from error
    say(f"wrote {args.emit}")


def _entry(row: Row, outcome: Judgement) -> dict[str, object]:
    return {
        "file": row.file,
        "line": row.site.line,
        "kind": row.site.kind,
        "target": str(row.target),
        "version": outcome.release.label,
        "verdict": outcome.verdict,
        "message": outcome.message,
    }


def _notable(rows: Sequence[Row], everything: bool = False) -> Iterator[tuple[Row, Judgement]]:
    wanted = set(GateVerdict) if everything else {GateVerdict.BROKEN, GateVerdict.UNKNOWN}
    return ((row, o) for row in rows for o in row.outcomes if o.verdict in wanted)


def _annotations(rows: Sequence[Row]) -> Iterator[str]:
    for row, outcome in _notable(rows):
        heading = f"{row.site.kind} of {row.target} is {outcome.verdict} on {outcome.release.label}"
        yield annotation(outcome.verdict, heading, outcome.message, (row.file, row.site.line))


def _text(rows: Sequence[Row], releases: Sequence[Release], everything: bool) -> Iterator[str]:
    for row, outcome in _notable(rows, everything):
        verdict = paint(str(outcome.verdict), outcome.verdict)
        site = f"{row.site.kind} {row.target}"
        yield f"{row.file}:{row.site.line}: {verdict} on {outcome.release.label}: {site}"
        if outcome.message:
            yield f"  {outcome.message}"
    patches = sum(row.site.kind == "patch" for row in rows)
    yield f"Imports: {len(rows) - patches}. Hand-made patches: {patches}."
    for column, release in enumerate(releases):
        yield f"{release}: {tally(row.outcomes[column].verdict for row in rows)}"
