"""Apply patches for the length of one test, and catch those that a test leaves behind.

This module is also a pytest plugin. With ``pytest_plugins = ["patchkit.testing"]`` in the top
``conftest.py``, or ``-p patchkit.testing``, every test is checked for leaks.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from patchkit._declare import Patch, PatchSet, Phase
from patchkit._runtime.engine import Engine, active_engines
from patchkit._runtime.reporting.report import Status

__all__ = ["applied", "no_leaks"]

_ACTIVE = (Status.APPLIED, Status.PENDING, Status.DISPLACED)


@contextmanager
def applied(
    patches: Patch | PatchSet,
    /,
    *ids: str,
    host: str | None = None,
    host_version: str | None = None,
    **facts: Any,
) -> Iterator[Engine]:
    """Apply one patch, a set, or the named patches of a set, and revert on the way out.

    Targets are imported, so nothing stays pending. ``AssertionError`` is raised if a patch fails,
    or if one that was asked for by name is not applied: the test would otherwise pass unpatched.
    ``host`` is for a single patch, and defaults to its target's top-level package.
    """
    if isinstance(patches, Patch):
        patch_set, ids = _alone(patches, host), (patches.id,)
    else:
        patch_set = _subset(patches, ids) if ids else patches
    engine = Engine(patch_set, host_version=host_version)
    try:
        engine.apply(Phase.WORKER, **facts)
        for patch in patch_set.ordered:
            engine._import_targets(patch)
        missed = [
            outcome
            for outcome in engine.report()
            if outcome.status is Status.FAILED
            or (outcome.id in ids and outcome.status is not Status.APPLIED)
        ]
        if missed:
            raise AssertionError("\n".join(map(str, missed)))
        yield engine
    finally:
        engine.revert()


@contextmanager
def no_leaks() -> Iterator[None]:
    """Raise ``AssertionError`` if the block leaves patches applied or pending.

    Engines that the block started are reverted first, so that later tests are not affected.
    """
    before = _active_patches()
    yield
    leaks = []
    for engine, ids in reversed(_active_patches().items()):
        leaks += [id for id in ids if id not in before.get(engine, ())]
        if engine not in before:
            engine.revert()
    if leaks:
        raise AssertionError(f"leaked patches: {', '.join(leaks)}")


def _active_patches() -> dict[Engine, list[str]]:
    return {
        engine: [outcome.id for outcome in engine.report() if outcome.status in _ACTIVE]
        for engine in active_engines()
    }


def _alone(patch: Patch, host: str | None) -> PatchSet:
    if patch.requires:
        raise ValueError(f"{patch.id} requires other patches; use applied(its_set, {patch.id!r})")
    host = host or patch.targets[0].module.partition(".")[0]
    return PatchSet(name="test", host=host, patches=[replace(patch, after=())])


def _subset(patch_set: PatchSet, ids: tuple[str, ...]) -> PatchSet:
    """The named patches, with what they require and the rest of their groups."""
    wanted, queue = set(), list(ids)
    for id in queue:
        if id not in wanted:
            wanted.add(id)
            patch = patch_set[id]
            queue += patch.requires
            queue += [other.id for other in patch_set if patch.group and other.group == patch.group]
    patches = [
        replace(patch, after=[id for id in patch.after if id in wanted])
        for patch in patch_set.ordered
        if patch.id in wanted
    ]
    return replace(patch_set, patches=patches)


if "pytest" in sys.modules:
    import pytest

    @pytest.fixture(autouse=True)
    def no_leaked_patches() -> Iterator[None]:
        """Fail a test that leaves patches behind."""
        with no_leaks():
            yield
