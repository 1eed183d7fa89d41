"""Settles which of several hand-made patches of one target gets to declare it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from patchkit._static.emit.drafts import Draft


def settle(drafts: Sequence[Draft]) -> None:
    by_target = defaultdict(list)
    for draft in sorted(drafts, key=lambda draft: (draft.in_worker, draft.order)):
        by_target[draft.row.target].append(draft)
    for rivals in by_target.values():
        for earlier, later in combinations(rivals, 2):
            if _overlap(earlier, later) and not (earlier.off or later.off):
                _yield(earlier, later)
        for pair in combinations(rivals, 2):
            for draft in pair if _overlap(*pair) else ():
                draft.has_rival = True


def _overlap(a: Draft, b: Draft) -> bool:
    return bool(a.versions & b.versions) and not (a.comment or b.comment)


def _yield(earlier: Draft, later: Draft) -> None:
    loser, winner = earlier, later
    if earlier.value == later.value:
        loser, winner, reason = later, earlier, f"{earlier.place} sets the same"
    elif later.in_worker and not earlier.in_worker:
        later.off = f"in workers it overwrites the patch from {earlier.place}; merge the two"
        return
    else:
        reason = f"{later.place} overwrites it; if that one calls this one, make it a Wrap"
        later.notes.append(f"It overwrites the patch from {earlier.place}.")
    loser.versions &= ~winner.versions
    if loser.versions:
        loser.notes.append(f"On other versions {reason}.")
    else:
        loser.comment = reason
