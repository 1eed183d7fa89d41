"""What ``patchkit verify`` runs in its child processes. These may import the host."""

from __future__ import annotations

import traceback
from collections.abc import AsyncGenerator, Awaitable, Generator, Sequence
from contextlib import suppress
from importlib.metadata import EntryPoint
from typing import NamedTuple

from patchkit._declare import Phase, Ref
from patchkit._errors import Contained, RequiredPatchError, describe_error
from patchkit._plan import Settings, Verdict, find_host, make_plan
from patchkit._runtime.engine import Engine, active_engines
from patchkit._runtime.reporting.report import Outcome, Status


class ProbeRun(NamedTuple):
    """The outcome of running one probe."""

    error: str | None
    outcomes: list[Outcome]
    """The outcomes of the requested patches after the probe has run."""


def load_entry_point(name: str, value: str, group: str) -> str | None:
    """Load an entry point, and return the error if that raises."""
    with Contained() as loading:
        EntryPoint(name, value, group).load()
    return _reported(loading.error)


def apply_patches(set_path: str, ids: Sequence[str]) -> list[Outcome]:
    """Apply the set, and import the targets of these patches. Those not wanted are ``skipped``."""
    engine = _applied(set_path)
    patch_set, records = engine.patch_set, engine._lifecycle.records
    plan = make_plan(patch_set, find_host(patch_set), Settings.read())
    outcomes = []
    for outcome in engine._settle([patch_set[id] for id in ids]):
        if plan[outcome.id].verdict is Verdict.CONDITIONAL and outcome.status is not Status.APPLIED:
            outcome = Outcome(outcome.id, Status.SKIPPED, plan[outcome.id].reason)
        elif outcome.status is Status.SKIPPED and records[outcome.id].blocked_by is Verdict.FAILED:
            outcome = Outcome(outcome.id, Status.FAILED, outcome.reason)
        outcomes.append(outcome)
    return outcomes


def run_probe(set_path: str, ids: Sequence[str]) -> ProbeRun:
    """Apply the set, and run the probe that these patches share."""
    engine = _applied(set_path)
    patches = [engine.patch_set[id] for id in ids]
    engine._settle(patches)
    with Contained() as running:
        declared = patches[0].probe
        probe = declared.resolve() if isinstance(declared, Ref) else declared
        assert probe is not None
        result = probe()
        if isinstance(result, Awaitable | Generator | AsyncGenerator):
            raise TypeError(f"it returned a {type(result).__name__}, and so has not run")
    report = engine.report()
    return ProbeRun(_reported(running.error), [report[id] for id in ids])


def _applied(set_path: str) -> Engine:
    # A preloaded host may have loaded its plugins, which applied patches under other variables.
    for engine in reversed(active_engines()):
        engine.revert()
    engine = Engine(Ref(set_path).resolve())
    with suppress(RequiredPatchError):  # the report has the failure
        engine.apply(Phase.WORKER)
    return engine


def _reported(error: BaseException | None) -> str | None:
    if error is None:
        return None
    traceback.print_exception(error)
    *_, last = traceback.extract_tb(error.__traceback__)
    # A bare assert has no message but its line.
    return " ".join(describe_error(error).split()).removesuffix(":") + (
        "" if error.args else f" at `{last.line}`"
    )
