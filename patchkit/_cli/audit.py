"""``patchkit audit``: the upgrade gate for code that does not use patchkit."""

from __future__ import annotations

import argparse
import atexit
import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from patchkit._cli.options import (
    add_against,
    add_fail_on,
    exit_status,
    load_sets,
    loadable_sets,
    typed_path,
)
from patchkit._cli.output import print_json, say
from patchkit._declare import Patch
from patchkit._errors import UsageError
from patchkit._static.audit.fixes import Fixed, fix, unified_diff
from patchkit._static.audit.project import ImportRoot, scan_project
from patchkit._static.audit.rows import Audit, Judgement, NamedRow, Row
from patchkit._static.audit.run import audit
from patchkit._static.emit.starter import declarations
from patchkit._static.files.pyproject import ProjectSettings, project_settings
from patchkit._static.files.storage import written_atomically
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
    """Add the command's options."""
    parser.add_argument(
        "dir", type=typed_path, metavar="DIR", help="the plugin's folder, or its wheel"
    )
    parser.add_argument("--host", help="the distribution that the plugin extends")
    add_against(parser)
    add_fail_on(parser)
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
    parser.add_argument(
        "--all",
        action="store_true",
        help="also list the sites that are fine, and the unchecked names",
    )
    parser.add_argument(
        "--fix", action="store_true", help="rewrite the plugin's files where the fix is certain"
    )
    parser.add_argument(
        "--diff", action="store_true", help="with --fix, print a diff and change nothing"
    )
    parser.add_argument(
        "--emit",
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="write starter declarations to a new file, or print them instead of the report",
    )


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    settings = _settings(args)
    releases, since = find_releases(args.against, args.host, say), _since(args)
    patches, others = _declared_patches(args), OtherPackages(say)
    with ExitStack() as stack:
        is_host = host_packages([*releases, *filter(None, [since])])
        stack.enter_context(_few_collections())

        def audited(edits: Mapping[Path, bytes] | None = None) -> tuple[list[ImportRoot], Audit]:
            tell = say if edits is None else lambda _: None
            roots = scan_project(args.dir, is_host, stack, tell, settings.patch_helpers, edits)
            gc.freeze()  # the plugin's trees last to the end
            return roots, audit(roots, releases, patches, others, since)

        roots, found = audited()
        if args.emit:
            _emit(roots, found, settings, args)
        if args.fix:
            fixed = fix(found, lambda edits: audited(edits)[1])
            found = fixed.audit
            _write_fixes(fixed, args.diff)
    problems = [problem for root in roots for problem in root.problems]
    if args.json:
        _print_json(found, problems, args.all)
    elif args.emit != _STDOUT and not args.diff:
        print(_RENDERERS[args.format](found, args.all))
    for problem in problems:
        args.complain(f"{problem}; the file was left out")
    return exit_status(
        args, (o.verdict for row in found.rows for o in row.outcomes if not o.is_old)
    )


def _settings(args: argparse.Namespace) -> ProjectSettings:
    """Check the options, and fill in those that ``[tool.patchkit]`` gives."""
    if sum([args.json, args.format != "text", args.emit == _STDOUT, args.diff]) > 1:
        raise UsageError(
            "only one of --json, --format, --diff and --emit without a file can have stdout"
        )
    if not args.dir.exists():
        raise UsageError(f"{args.dir} does not exist")
    if args.emit and (args.since is not None or args.fix):
        raise UsageError("--emit writes every patch, so it does not go with --since or --fix")
    settings = project_settings(args.dir)
    args.host = args.host or settings.host
    if args.since is None and settings.since and not args.emit:
        args.since = _relative_to(settings.folder, settings.since)
    if not args.host:
        raise UsageError("name the host with --host, or with host in [tool.patchkit]")
    if args.diff and not args.fix:
        raise UsageError("--diff goes with --fix")
    if args.fix and args.since is None:
        raise UsageError("--fix needs --since, the release on which the plugin must go on running")
    if args.fix and args.dir.suffix == ".whl":
        raise UsageError("--fix rewrites files, so give it the plugin's folder and not a wheel")
    return settings


def _relative_to(folder: Path, source: str) -> str:
    """Resolve a source from ``pyproject.toml`` against that file's folder, if it is a path."""
    path = source.removeprefix("git+")
    is_path = any((folder / part).exists() for part in (path, path.partition("@")[0]))
    return source.removesuffix(path) + str(folder / path) if is_path else source


def _write_fixes(fixed: Fixed, as_diff: bool) -> None:
    for path, content in fixed.files.items():
        try:
            if as_diff:
                print(unified_diff(path, content), end="")
            else:
                with written_atomically(path.resolve()) as file:
                    file.write(content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
    say(f"{'would fix' if as_diff else 'fixed'} {fixed.sites} sites in {len(fixed.files)} files")


@contextmanager
def _few_collections() -> Iterator[None]:
    """Pause automatic garbage collection, since each pass over the trees takes a second.

    The audit collects explicitly between releases.
    """
    atexit.register(gc.freeze)
    with without_collections():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, which is rarely collected


def _declared_patches(args: argparse.Namespace) -> list[Patch]:
    # An audit works without any set, and is then only stricter.
    sets = load_sets(args) if args.sets else loadable_sets(lambda text: say(f"warning: {text}"))
    return [patch for patch_set in sets if patch_set.host == args.host for patch in patch_set]


def _emit(
    roots: list[ImportRoot], found: Audit, settings: ProjectSettings, args: argparse.Namespace
) -> None:
    name = args.dir.resolve().stem.partition("-")[0]
    rows = [row for row in found.rows if isinstance(row, NamedRow)]
    text, summary = declarations(roots, rows, found.releases, name, settings.entry_points)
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
        unchecked=[each._asdict() for each in found.unchecked],
        unreadable=problems,
    )


def _entry(row: Row, outcome: Judgement) -> dict[str, object]:
    return {
        "file": row.file,
        "line": row.site.line,
        "kind": row.kind,
        "target": str(row.target),
        "version": outcome.release.label,
        "verdict": outcome.verdict,
        "message": f"{outcome.message}\n{outcome.diff}".rstrip(),
        **({"host": outcome.declaration._asdict()} if outcome.declaration else {}),
    }
