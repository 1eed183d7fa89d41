"""What a matrix says about the declared ranges."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from patchkit._static.gate.results import GateVerdict, Matrix, Result


class Advice(NamedTuple):
    """A suggestion about one patch's version range."""

    id: str
    kind: Literal["too-wide", "could-widen", "obsolete"]
    versions: list[str]
    message: str


def advise(matrix: Matrix) -> Iterator[Advice]:
    """The ranges that are too wide, could be wider, or cover releases which need no patch."""
    for id, row in matrix.rows.items():
        declared = matrix.patch_set[id].versions
        named = f"its range ({declared or 'any'})"
        if broken := _labels([r for r in row if r.verdict is GateVerdict.BROKEN]):
            message = f"{named} is too wide: it is broken on {matrix.spell(broken)}{_bounds(row)}"
            yield Advice(id, "too-wide", broken, message)
        if fitting := _labels([r for r in row if _would_fit(r, matrix)]):
            message = f"{named} could be wider: it would also fit {matrix.spell(fitting)}"
            yield Advice(id, "could-widen", fitting, message)
        if needless := _labels([r for r in row if r.is_obsolete]):
            everywhere = len(needless) == sum(result.applies for result in row)
            action = "remove it unless older releases need it" if everywhere else "narrow its range"
            message = f"it is obsolete on {matrix.spell(needless)}: {action}"
            yield Advice(id, "obsolete", needless, message)


def _labels(results: list[Result]) -> list[str]:
    return [result.release.label for result in results]


def _would_fit(result: Result, matrix: Matrix) -> bool:
    """Whether an out-of-range patch has no findings, and no other patch has its target there."""
    if result.applies or result.observed:
        return False
    column, targets = matrix.releases.index(result.release), set(result.patch.targets)
    others = (row[column] for row in matrix.rows.values())
    return not any(other.applies and targets & set(other.patch.targets) for other in others)


def _bounds(row: list[Result]) -> str:
    """The limits that would leave out the broken releases, where they lie at the ends."""
    checked = [result for result in row if result.applies and result.release.number]
    sound = [index for index, r in enumerate(checked) if r.verdict is not GateVerdict.BROKEN]
    if not sound or sound[-1] - sound[0] >= len(sound):
        return ""
    limits = [f">={checked[sound[0]].release.number}"] if sound[0] else []
    limits += [f"<{result.release.number}" for result in checked[sound[-1] + 1 :][:1]]
    return f"; {','.join(limits)} leaves that out" if limits else ""
