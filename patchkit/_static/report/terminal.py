"""The matrix for a terminal, in colour where one is attached."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator

from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix
from patchkit._static.report.cells import cell, details, status_of, tally, title

_COLOURS = {"ok": 32, "broken": 31, "drifted": 33, "unknown": 35, "obsolete": 36, "-": 2}
_DIFF_STATUS = {"+": "ok", "-": "broken", "@": "obsolete"}


def paint(text: str, status: str) -> str:
    """The text in the colour of a status, if stdout is a terminal."""
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_COLOURS[status]}m{text}\x1b[0m" if wanted and status in _COLOURS else text


def diff_lines(diff: str) -> list[str]:
    """A diff's lines, indented and coloured."""
    return [f"    {paint(line, _DIFF_STATUS.get(line[:1], ''))}" for line in diff.splitlines()]


def render(matrix: Matrix) -> str:
    """The report of ``check``: the summary, the findings, the advice and the matrix."""
    lines = [title(matrix), tally(map(status_of, matrix.results))]
    for detail in details(matrix):
        status = paint(detail.status, detail.status)
        where = f"{status} on {matrix.spell(detail.versions)} [{detail.kind}]"
        lines += ["", f"{', '.join(detail.ids)}: {where}"]
        lines.append(f"  {detail.message}")
        lines += diff_lines(detail.diff)
    if advice := list(advise(matrix)):
        lines += ["", "Ranges", *(f"  {item.id}: {item.message}" for item in advice)]
    return "\n".join([*lines, *_tables(matrix)])


def _tables(matrix: Matrix) -> Iterator[str]:
    """One table, or several below each other where the releases do not fit the window."""
    ranges = {id: matrix.patch_set[id].versions or "any" for id in matrix.rows}
    id_width = max(map(len, ["PATCH", *ranges]))
    range_width = max(map(len, ["RANGE", *ranges.values()]))
    width = max(len("obsolete"), *(len(release.label) for release in matrix.releases))
    room = shutil.get_terminal_size().columns - id_width - range_width - 2
    step = max(room // (width + 2), 3) if sys.stdout.isatty() else len(matrix.releases)
    for start in range(0, len(matrix.releases), step):
        labels = (release.label.ljust(width) for release in matrix.releases[start : start + step])
        yield ""
        yield "  ".join(["PATCH".ljust(id_width), "RANGE".ljust(range_width), *labels]).rstrip()
        for id, row in matrix.rows.items():
            texts = map(cell, row[start : start + step])
            cells = (paint(text, text) + " " * (width - len(text)) for text in texts)
            yield "  ".join([id.ljust(id_width), ranges[id].ljust(range_width), *cells]).rstrip()
