"""What the commands have in common: options, finding the sets, and output."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from itertools import chain

from patchkit._declare import PatchSet, Ref
from patchkit._errors import UsageError
from patchkit._plan.input_warnings import ENTRY_POINT_GROUP, installed_sets
from patchkit._suggest import did_you_mean

EXIT_OK = 0
EXIT_FINDINGS = 1
EXIT_USAGE = 2


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="sets",
        metavar="SET",
        help="the name of an installed patch set, or MODULE:NAME; may be repeated "
        "(default: all installed sets)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON alone on stdout")


def load_sets(args: argparse.Namespace) -> list[PatchSet]:
    """The sets named by ``--set``, or else the installed ones."""
    paths = args.sets or installed_sets()
    if not paths:
        raise UsageError(
            f"no patch set is installed under the entry point {ENTRY_POINT_GROUP}; "
            "name one with --set MODULE:NAME"
        )
    if args.sets and os.getcwd() not in sys.path:
        # Last, so that a stray file here cannot shadow an installed package.
        sys.path.append(os.getcwd())
    found = [_sets_named(p) if args.sets and ":" not in p else [_load_set(p)] for p in paths]
    return list(dict.fromkeys(chain.from_iterable(found)))


def _sets_named(name: str) -> list[PatchSet]:
    """The installed sets of this name. Another that does not load is no obstacle."""
    sets, failures = [], []
    for path in installed_sets():
        try:
            sets.append(_load_set(path))
        except UsageError as error:
            failures.append(f"; {error}")
    if named := [patch_set for patch_set in sets if patch_set.name == name]:
        return named
    names = sorted({patch_set.name for patch_set in sets})
    raise UsageError(
        f"no installed set is called {name!r}{did_you_mean(name, names)}; "
        f"installed: {', '.join(names) or 'none'}; name any other as MODULE:NAME"
        + "".join(failures)
    )


def _load_set(path: str) -> PatchSet:
    if ":" not in path or (".py:" in path and os.path.isfile(path.rpartition(":")[0])):
        raise UsageError(f"a set is named as MODULE:NAME, like my.patches:PATCHES, not {path!r}")
    try:
        with redirect_stdout(sys.stderr):
            found = Ref(path).resolve()
    except Exception as error:
        raise UsageError(f"cannot load the set {path}: {type(error).__name__}: {error}") from error
    if not isinstance(found, PatchSet):
        raise UsageError(f"{path} is a {type(found).__name__}, not a PatchSet")
    return found


def print_json(**document: object) -> None:
    print(json.dumps({"schema": 1, **document}, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. On a terminal the last one wraps, so put the prose there."""
    import shutil
    import textwrap

    lines = [[title.upper() for title in header], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    margin = sum(widths) + 2 * len(widths)
    room = shutil.get_terminal_size().columns - margin
    for *cells, last in lines:
        if sys.stdout.isatty() and room >= 30:
            last = f"\n{' ' * margin}".join(textwrap.wrap(last, room, break_on_hyphens=False))
        print("  ".join([*map(str.ljust, cells, widths), last]).rstrip())
