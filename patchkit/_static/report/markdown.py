"""The matrix as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable

from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix
from patchkit._static.report.cells import cell, details, status_of, tally, title


def render(matrix: Matrix) -> str:
    labels = [escaped(release.label) for release in matrix.releases]
    lines = [f"## {escaped(title(matrix))}", "", tally(map(status_of, matrix.results)), ""]
    lines += [_row(["Patch", "Range", *labels]), _row(["---"] * (len(labels) + 2))]
    for id, row in matrix.rows.items():
        versions = matrix.patch_set[id].versions
        cells = (f"**{cell(result)}**" if result.verdict.fails else cell(result) for result in row)
        lines.append(_row([f"`{id}`", f"`{versions}`" if versions else "any", *cells]))
    if found := details(matrix):
        lines += ["", "### Findings", ""]
    for detail in found:
        versions = escaped(matrix.spell(detail.versions))
        where = f"`{'`, `'.join(detail.ids)}`: {detail.status} on {versions}"
        lines.append(f"- {where} (`{detail.kind}`): {escaped(detail.message)}")
        lines += diff_block(detail.diff)
    if advice := list(advise(matrix)):
        lines += ["", "### Ranges", ""]
        lines += [f"- `{item.id}`: {escaped(item.message)}" for item in advice]
    return "\n".join(lines)


def diff_block(diff: str) -> list[str]:
    """Under an item of a list."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", diff))])
    block = [f"{fence}diff", *diff.splitlines(), fence]
    return ["", *(f"  {line}" for line in block), ""] if diff else []


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&~$])", r"\\\1", " ".join(text.splitlines()))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
