"""The search behind ``patchkit bisect``, and the runs of the command that it needs."""

from __future__ import annotations

import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from patchkit._cli.output import say
from patchkit._cli.processes import run_watched
from patchkit._declare import Patch
from patchkit._env import env_list
from patchkit._errors import UsageError

Trial = Callable[[frozenset[str]], bool]
"""Whether the command fails with just these patches on."""


def needs_of(patches: Sequence[Patch]) -> dict[str, list[str]]:
    """For each patch, those that it requires and those of its group."""
    groups = defaultdict(list)
    for patch in patches:
        if patch.group:
            groups[patch.group].append(patch.id)
    return {patch.id: [*patch.requires, *groups.get(patch.group or "", ())] for patch in patches}


def with_needs(ids: Iterable[str], needs: Mapping[str, Sequence[str]]) -> frozenset[str]:
    """The patches, and every other that must be on for them to be applied."""
    found, queue = set(), list(ids)
    for id in queue:
        if id not in found:
            found.add(id)
            queue += needs.get(id, ())
    return frozenset(found)


def without(
    patches: Iterable[str], dropped: Iterable[str], needs: Mapping[str, Sequence[str]]
) -> frozenset[str]:
    """The patches that can still be applied once these are off."""
    gone = frozenset(dropped)
    return frozenset(id for id in patches if gone.isdisjoint(with_needs([id], needs)))


def next_smaller(
    patches: frozenset[str], needs: Mapping[str, Sequence[str]]
) -> list[frozenset[str]]:
    """The largest sets that leave out one of the patches."""
    sets = dict.fromkeys(without(patches, [id], needs) for id in sorted(patches))
    return [one for one in sets if not any(one < other for other in sets)]


def ever_smaller_causes(
    suspects: Sequence[str], needs: Mapping[str, Sequence[str]], fails: Trial
) -> Iterator[frozenset[str]]:
    """Ever smaller sets that fail and have no patch to spare. The last is the smallest.

    The command must fail with all suspects on, and pass with none. ``suspects`` are in the order of
    application. Every set that is tried holds what its members need.
    """
    smallest = len(suspects) + 1
    explored = set()
    queue = [frozenset(suspects)]
    for pool in queue:
        if pool in explored or not fails(pool):
            continue
        explored.add(pool)
        found = _minimal([id for id in suspects if id in pool], needs, fails)
        if len(found) < smallest:
            smallest = len(found)
            yield found
        if smallest == 1:
            break
        # Another, smaller cause would have to do without one of these.
        queue += (without(pool, [id], needs) for id in sorted(found))


def _minimal(
    pool: Sequence[str], needs: Mapping[str, Sequence[str]], fails: Trial
) -> frozenset[str]:
    """Bisect for the last patch that the failure needs, keep it, and repeat on those before it."""
    kept: frozenset[str] = frozenset()
    while pool and not fails(kept):
        passing, failing = 0, len(pool)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if fails(with_needs([*kept, *pool[:middle]], needs)):
                failing = middle
            else:
                passing = middle
        kept, pool = with_needs([*kept, pool[passing]], needs), pool[:passing]
    # A member of a group may have come along only because the culprit is its prerequisite.
    while smaller := next(filter(fails, next_smaller(kept, needs)), None):
        kept = smaller
    return kept


class Flaky(Exception):
    """The command both passed and failed with the same patches on."""


class OutOfRuns(Exception):
    """The command has been run as often as is allowed."""


@dataclass
class Trials:
    """Runs the command with some patches disabled, and remembers each result."""

    command: list[str]
    suspects: list[str]
    timeout: float | None
    show_output: bool
    max_runs: int
    runs: int = 0
    results: dict[frozenset[str], bool] = field(default_factory=dict)

    def fails(self, enabled: frozenset[str]) -> bool:
        if enabled not in self.results:
            self.results[enabled] = self._try(enabled, "")
        return self.results[enabled]

    def repeat(self, enabled: frozenset[str], times: int) -> None:
        """Raise ``Flaky`` unless the result stays the same."""
        first = self.fails(enabled)
        if any(self._try(enabled, ", again") != first for _ in range(times)):
            raise Flaky(f"{len(enabled)} of {len(self.suspects)} patches on")

    def _try(self, enabled: frozenset[str], remark: str) -> bool:
        if self.runs == self.max_runs:
            raise OutOfRuns
        self.runs += 1
        started = time.monotonic()
        run = f"run {self.runs}: {len(enabled)} of {len(self.suspects)} patches on{remark}"
        say(f"{run} ...", end="\n" if self.show_output else " ")
        status = self._run([id for id in self.suspects if id not in enabled])
        result = {0: "passes", None: "times out"}.get(status, f"fails with status {status}")
        say(f"{result} ({time.monotonic() - started:.1f} s)")
        return status != 0

    def _run(self, disabled: list[str]) -> int | None:
        variables = {"PATCHKIT_DISABLE": also_disabled(disabled)}
        output = 2 if self.show_output else subprocess.DEVNULL
        try:
            return run_watched(self.command, variables, output, self.timeout)
        except OSError as error:
            say("")
            raise UsageError(f"cannot run {self.command[0]}: {error.strerror}") from error


def also_disabled(ids: list[str]) -> str:
    """A value for ``PATCHKIT_DISABLE`` that adds these patches to what it holds now."""
    return ",".join([*env_list("PATCHKIT_DISABLE"), *ids])
