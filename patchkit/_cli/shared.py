"""What the commands have in common: options, exit statuses and output."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

EXIT_OK = 0
EXIT_FINDINGS = 1
EXIT_TROUBLE = 2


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
