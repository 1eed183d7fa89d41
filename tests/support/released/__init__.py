"""Observes what a user can rely on, in whichever vllm-fl this interpreter imports.

A surface maps parts to subjects, and each subject to facts about it. ``scripts/record-release``
stores a release's, and ``tests/released`` compares today's with each stored one.
"""

NEEDS = "needs "
"""Begins a fact that binds the caller. Such a fact may go, and no new one may come."""


def broken_promises(released: dict[str, list[str]], today: dict[str, list[str]]) -> list[str]:
    """How one part of today's surface fails someone who wrote code for the released one."""
    broken = []
    for subject, facts in released.items():
        if subject not in today:
            broken.append(f"{subject} is gone")
            continue
        lost = [f for f in facts if f not in today[subject] and not f.startswith(NEEDS)]
        demands = [f for f in today[subject] if f not in facts and f.startswith(NEEDS)]
        broken += [f"{subject}: no longer true: {fact}" for fact in lost]
        broken += [f"{subject} now {fact}" for fact in demands]
    return broken
