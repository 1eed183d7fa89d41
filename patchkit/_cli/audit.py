"""``patchkit audit``: the upgrade gate for code that does not use patchkit."""

from __future__ import annotations

import argparse
import atexit
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from patchkit._cli.against import add_against, typed_path
from patchkit._cli.sets import load_sets, loadable_sets
from patchkit._cli.shared import EXIT_FINDINGS, EXIT_OK, print_json
from patchkit._cli.streams import say
from patchkit._declare import Patch
from patchkit._errors import UsageError
from patchkit._static.audit.project import ImportRoot, scan_project
from patchkit._static.audit.rows import Audit, Judgement, NamedRow, Row
from patchkit._static.audit.run import audit
from patchkit._static.emit.starter import declarations
from patchkit._static.report import causes
from patchkit._static.sources import Release, find_releases
from patchkit._static.symbols.others import OtherPackages
from patchkit._static.symbols.releases import host_packages, without_collections

_STDOUT = "-"
_RENDERERS = {
    "text": causes.text,
    "markdown": causes.markdown,
    "html": causes.html,
    "github": causes.github,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", type=typed_path, metavar="DIR", help="the plugin's folder, or its wheel"
    )
    parser.add_argument("--host", required=True, help="the distribution that the plugin extends")
    add_against(parser)
    parser.add_argument(
        "--since",
        metavar="SRC",
        help="the release that the plugin runs on today: report only what is worse than there, "
        "and the changes in the code that the plugin overrides or replaces",
    )
    parser.add_argument(
        "--format",
        choices=list(_RENDERERS),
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
    if args.emit and args.since is not None:
        raise UsageError("--emit writes every patch, so it does not go with --since")
    releases, since = find_releases(args.against, args.host, say), _since(args)
    with ExitStack() as stack:
        is_host = host_packages([*releases, *filter(None, [since])])
        stack.enter_context(_few_collections())
        roots = scan_project(args.dir, is_host, stack, say)
        gc.freeze()  # the plugin's trees last to the end
        found = audit(roots, releases, _declared_patches(args), OtherPackages(say), since)
        if args.emit:
            _emit(roots, found, args)
    problems = [problem for root in roots for problem in root.problems]
    if args.json:
        _print_json(found, problems, args.all)
    elif args.emit != _STDOUT:
        print(_RENDERERS[args.format](found, args.all))
    for problem in problems:
        args.complain(f"{problem}; the file was left out")
    fails = any(o.verdict.fails and not o.is_old for row in found.rows for o in row.outcomes)
    return EXIT_FINDINGS if fails else EXIT_OK


@contextmanager
def _few_collections() -> Iterator[None]:
    """The audit collects between releases. Any other pass over its trees takes a second."""
    atexit.register(gc.freeze)
    with without_collections():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, which is rarely collected


def _declared_patches(args: argparse.Namespace) -> list[Patch]:
    # An audit needs none, and without one it can only be stricter.
    sets = load_sets(args) if args.sets else loadable_sets(lambda text: say(f"warning: {text}"))
    return [patch for patch_set in sets if patch_set.host == args.host for patch in patch_set]


def _emit(roots: list[ImportRoot], found: Audit, args: argparse.Namespace) -> None:
    name = args.dir.resolve().stem.partition("-")[0]
    rows = [row for row in found.rows if isinstance(row, NamedRow)]
    text, summary = declarations(roots, rows, found.releases, name, args.host)
    if args.emit == _STDOUT:
        print(text, end="")
        return
    try:
        with typed_path(args.emit).open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {args.emit}: {error.strerror}") from error
    say(f"wrote {args.emit}: {summary}")


def _since(args: argparse.Namespace) -> Release | None:
    found = find_releases([args.since], args.host, say) if args.since is not None else []
    if len(found) > 1:
        raise UsageError(f"--since takes one release, and {args.since!r} names {len(found)}")
    return next(iter(found), None)


def _print_json(found: Audit, problems: list[str], everything: bool) -> None:
    is_whole = everything or found.since is None
    print_json(
        sites=[_entry(r, o) for r in found.rows for o in r.outcomes if is_whole or o.is_notable],
        unused_ignores=[{**i._asdict(), "message": i.message} for i in found.idle_ignores],
        unreadable=problems,
    )


def _entry(row: Row, outcome: Judgement) -> dict[str, object]:
    return {
        "file": row.file,
        "line": row.site.line,
        "kind": row.site.kind,
        "target": str(row.target),
        "version": outcome.release.label,
        "verdict": outcome.verdict,
        "message": f"{outcome.message}\n{outcome.diff}".rstrip(),
    }
