"""Works out the verdicts of ``patchkit verify``, from runs with and without each patch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Literal, NamedTuple, TypeVar

from patchkit._cli import probing
from patchkit._cli.bisection import also_disabled, needs_of, with_needs
from patchkit._cli.output import say
from patchkit._cli.processes import Died, ForkServer
from patchkit._declare import PatchSet
from patchkit._runtime.reporting.report import Outcome, Status

_Result = TypeVar("_Result")
_Run = tuple[Callable[[], _Result], Mapping[str, str]]
"""A function for a child process, and the environment variables to set there."""

_ALWAYS = {"PATCHKIT_STRICT": "0", "PATCHKIT_STATUS": "0", "PATCHKIT_ALLOW_DRIFT": "all"}


class PatchVerdict(NamedTuple):
    """What ``verify`` says of one patch."""

    verdict: Literal["proven", "unneeded", "failed", "unproven", "skipped"]
    message: str


class Children:
    """Runs functions in child processes, as many at once as there are servers."""

    def __init__(self, servers: Sequence[ForkServer], timeout: float) -> None:
        self._count, self._timeout = len(servers), timeout
        self._idle: SimpleQueue[ForkServer] = SimpleQueue()
        for server in servers:
            self._idle.put(server)

    def run(self, runs: Iterable[_Run[_Result]]) -> Iterable[_Result | Died]:
        threads = ThreadPoolExecutor(self._count)
        try:
            yield from threads.map(self._one, runs)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _one(self, run: _Run[_Result]) -> _Result | Died:
        server = self._idle.get()
        try:
            return server.call(run[0], {**_ALWAYS, **run[1]}, self._timeout)
        finally:
            self._idle.put(server)


def verify_set(
    patch_set: PatchSet, path: str, ids: Sequence[str], children: Children
) -> dict[str, PatchVerdict]:
    """Verify these patches. Each run applies the whole set, but for the patches that fail."""
    say(f"applying the set {patch_set.name}")
    outcomes = _outcomes(patch_set, path, children)
    verdicts = {}
    sharers: list[list[str]] = []
    for id in ids:
        outcome, probe = outcomes[id], patch_set[id].probe
        if outcome.status in (Status.SKIPPED, Status.DISABLED):
            verdicts[id] = PatchVerdict("skipped", outcome.reason)
        elif outcome.status is not Status.APPLIED:
            verdicts[id] = PatchVerdict("failed", f"it does not apply: {outcome.reason}")
        elif probe is None:
            verdicts[id] = PatchVerdict("unproven", "it applies, and has no probe")
        elif group := next((each for each in sharers if patch_set[each[0]].probe == probe), None):
            group.append(id)
        else:
            sharers.append([id])
    unfit = [id for id, each in outcomes.items() if each.status in (Status.FAILED, Status.PENDING)]
    verdicts |= _probed(path, sharers, unfit, children)
    for id, found in verdicts.items():
        if found.verdict in ("proven", "unneeded", "unproven") and outcomes[id].warnings:
            verdicts[id] = found._replace(
                message="; ".join([found.message, *outcomes[id].warnings])
            )
    return {id: verdicts[id] for id in ids}


def _outcomes(patch_set: PatchSet, path: str, children: Children) -> dict[str, Outcome]:
    ids = [patch.id for patch in patch_set.ordered]
    (together,) = children.run([(partial(probing.apply_patches, path, ids), {})])
    found = {} if isinstance(together, Died) else {each.id: each for each in together}
    # One patch may have ended the process, or broken an import that others waited for.
    unclear = [id for id in ids if id not in found or found[id].status is Status.PENDING]
    needs = needs_of(patch_set.ordered)

    def alone(id: str) -> _Run[list[Outcome]]:
        others = sorted(set(ids) - with_needs([id], needs))
        return partial(probing.apply_patches, path, [id]), _without(others)

    for id, result in zip(unclear, children.run(map(alone, unclear)), strict=True):
        if isinstance(result, Died):
            result = [Outcome(id, Status.FAILED, f"applying it {result.how}")]
        (found[id],) = result
    return found


def _probed(
    path: str, groups: list[list[str]], unfit: list[str], children: Children
) -> dict[str, PatchVerdict]:
    """Run each probe with and without its patches, and give the verdicts.

    ``groups`` holds the patches that share each probe, which runs only once with them all.
    """
    verdicts, passed = {}, []
    runs = [(partial(probing.run_probe, path, ids), _without(unfit)) for ids in groups]
    for ids, run in zip(groups, children.run(runs), strict=True):
        say(f"with {', '.join(ids)}: the probe {_failure(run) or 'passes'}")
        for index, id in enumerate(ids):
            if failure := _failure(run):
                verdicts[id] = PatchVerdict("failed", f"the probe {failure}")
            elif not isinstance(run, Died) and run.outcomes[index].status is not Status.APPLIED:
                verdicts[id] = PatchVerdict("failed", f"after the probe, {run.outcomes[index]}")
            else:
                passed.append(id)
    control = {"PATCHKIT_CONTROL_RUN": "1"}
    runs = [
        (partial(probing.run_probe, path, [id]), _without([*unfit, id]) | control) for id in passed
    ]
    for id, run in zip(passed, children.run(runs), strict=True):
        say(f"without {id}: the probe {'fails' if _failure(run) else 'passes'}")
        if failure := _failure(run):
            verdicts[id] = PatchVerdict("proven", f"without it, the probe {failure}")
        else:
            verdicts[id] = PatchVerdict("unneeded", "the probe passes without it too")
    return verdicts


def _failure(run: probing.ProbeRun | Died) -> str | None:
    """How the probe failed, if it did."""
    return run.how if isinstance(run, Died) else run.error and f"raised {run.error}"


def _without(ids: list[str]) -> dict[str, str]:
    """The environment that disables these patches, in the plugin's own engine and workers too."""
    return {"PATCHKIT_DISABLE": also_disabled(ids)}
