"""The matrix as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix
from patchkit._static.report.cells import cell, details, status_of, tally, title

LONGEST_COMMENT = 65_536
"""GitHub's limit, in characters."""
_RESERVE = 200


class Diff(NamedTuple):
    """A diff under an item of a list. It is folded, and is the first thing to be left out."""

    text: str

    def __str__(self) -> str:
        lines = self.text.splitlines()
        fence = _fence(self.text, 3)
        block = [
            f"<details><summary>Upstream diff, {len(lines)} lines</summary>",
            "",
            f"{fence}diff",
            *lines,
            fence,
            "",
            "</details>",
        ]
        return "\n".join(["", *(f"  {line}".rstrip() for line in block), ""])


def render(matrices: Sequence[Matrix]) -> str:
    """The report of ``check``: for each set the summary, the findings, and then the matrix."""
    head: list[str] = []
    entries: list[list[str | Diff]] = []
    for matrix in matrices:
        head += [f"## {escaped(title(matrix))}", "", tally(map(status_of, matrix.results)), ""]
        for detail in details(matrix):
            versions = escaped(matrix.spell(detail.versions))
            where = f"`{'`, `'.join(detail.ids)}`: {detail.status} on {versions}"
            entries.append(
                [f"- {where} (`{detail.kind}`): {escaped(detail.message)}", Diff(detail.diff)]
            )
    for matrix in matrices:
        if advice := [f"- `{item.id}`: {escaped(item.message)}" for item in advise(matrix)]:
            entries.append(["", f"### Ranges in {escaped(matrix.patch_set.name)}", "", *advice])
        entries.append(list(_table(matrix)))
    return comment(head, entries)


def comment(head: Sequence[str], entries: Sequence[Sequence[str | Diff]]) -> str:
    """Text that fits a GitHub comment: ``head``, then as many entries, then diffs, as fit."""
    room = LONGEST_COMMENT - _RESERVE - _length(head)
    kept = []
    for entry in entries:
        if (size := _length(line for line in entry if isinstance(line, str))) > room:
            break
        room -= size
        kept.append(entry)
    lines, lost_diffs = list(head), 0
    for line in (line for entry in kept for line in entry):
        if isinstance(line, str):
            lines.append(line)
        elif line.text and _length([str(line)]) <= room:
            room -= _length([str(line)])
            lines.append(str(line))
        else:
            lost_diffs += bool(line.text)
    if lost_diffs or len(kept) < len(entries):
        lost = f"{len(entries) - len(kept)} entries and {lost_diffs} diffs"
        lines += ["", f"Left out to fit a comment: {lost}. `--format html` has everything."]
    return "\n".join(lines)


def code(text: str) -> str:
    """The text as inline code."""
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _length(lines: Iterable[str]) -> int:
    return sum(len(line.encode()) + 1 for line in lines)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _table(matrix: Matrix) -> Iterator[str]:
    labels = [escaped(release.label) for release in matrix.releases]
    yield from ["", f"### Patches in {escaped(matrix.patch_set.name)}", ""]
    yield from [_row(["Patch", "Range", *labels]), _row(["---"] * (len(labels) + 2))]
    for id, row in matrix.rows.items():
        versions = matrix.patch_set[id].versions
        cells = (f"**{cell(result)}**" if result.verdict.fails else cell(result) for result in row)
        yield _row([f"`{id}`", f"`{versions}`" if versions else "any", *cells])


def escaped(text: str) -> str:
    """The text on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_<>\[\]|&~$])", r"\\\1", " ".join(text.splitlines()))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
