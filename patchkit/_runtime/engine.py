"""Applies a patch set to the running process, and takes it back."""

from __future__ import annotations

import atexit
import importlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from packaging.version import Version

from patchkit._declare import Host, Patch, PatchSet, Phase
from patchkit._env import env_flag
from patchkit._errors import Contained, RequiredPatchError, UsageError, describe_error
from patchkit._log import get_logger
from patchkit._plan import Decision, Settings, Verdict, digest, find_host, is_wanted, make_plan
from patchkit._plan.input_warnings import warn_of_doubts
from patchkit._runtime.applying.installer import ApplyContext
from patchkit._runtime.applying.lifecycle import Changes, Lifecycle
from patchkit._runtime.applying.records import PatchRecord
from patchkit._runtime.copies.pydantic_models import rebuild_models
from patchkit._runtime.copies.rebind import rebind_copies
from patchkit._runtime.imports.watcher import WATCHER
from patchkit._runtime.lock import LOCK, expect_first_uses
from patchkit._runtime.reporting.publish import Publisher
from patchkit._runtime.reporting.report import Outcome, Report, Status

_numbers = itertools.count()
_active: dict[Engine, None] = {}


class Engine:
    """Holds the state of one patch set in one process.

    ``host_version`` overrides both the installed version and the environment's.
    """

    def __init__(self, patch_set: PatchSet, host_version: str | None = None) -> None:
        if not isinstance(patch_set, PatchSet):
            raise TypeError(f"Engine takes a PatchSet, not a {type(patch_set).__name__}")
        self.patch_set = patch_set
        self._host_version = host_version
        # Get the logger now: structlog cannot be imported from the hook of a module that it
        # imports.
        self._logger = get_logger("patchkit")
        # Import this now too, rather than from an import hook. At module level, it would make every
        # module of declarations import multiprocessing.
        from patchkit._runtime.applying import child_processes

        self._child_processes = child_processes
        expect_first_uses()
        self._number = next(_numbers)
        self._lifecycle = Lifecycle(patch_set, self._on_import, self._is_essential)
        self._publisher = Publisher(patch_set.name, self._number)
        self._announced: dict[str, Outcome] = {}
        self._phase: Phase | None = None
        self._facts: dict[str, Any] = {}
        self._settings: Settings | None = None
        self._setting: ApplyContext | None = None

    @property
    def host_version(self) -> Version | None:
        """The release number that ranges are compared with, or ``None`` where it is unknown."""
        return self._host().release

    @property
    def role(self) -> str:
        """This process's name in ``patchkit status``. A forked child starts from the default."""
        return self._publisher.role

    @role.setter
    def role(self, role: str) -> None:
        self._publisher.set_role(role)

    def apply(self, phase: Phase | str = Phase.GLOBAL, **facts: Any) -> Report:
        """Apply the phase's patches, now or with their modules. Guards receive the facts.

        Raises ``RequiredPatchError`` if a required patch has failed, now or earlier.
        """
        if phase not in tuple(Phase):
            raise ValueError(f"phase must be 'global' or 'worker', not {phase!r}")
        with LOCK:
            self._phase = Phase.WORKER if self._phase is Phase.WORKER else Phase(phase)
            self._facts.update(facts)
        changes = self._plan_and_advance(self._deferral)
        report = self.report()
        self._raise_for(self._lifecycle.records.values(), changes)
        return report

    def apply_aliases(self, also: Callable[[Patch], bool] = lambda patch: False) -> Report:
        """Apply only the global module aliases. It imports nothing of the host and never raises.

        The global patches that ``also`` picks are applied too, now or with their modules.
        """

        def deferral(patch: Patch) -> str | None:
            is_early = patch.change.adds_module or also(patch)
            return None if is_early and patch.phase == Phase.GLOBAL else self._deferral(patch)

        try:
            self._plan_and_advance(deferral)
        except Exception as error:
            self._logger.error(f"the module aliases could not be applied: {describe_error(error)}")
        return self.report()

    def report(self) -> Report:
        """The state now, with lazy patches and whatever has been displaced."""
        if setting := self._setting:
            _catch_up()
            self._lifecycle.judge_second_runs(setting)
        return Report(self._announce(self._lifecycle.records.values()))

    def require(self, feature: str) -> None:
        """Raise ``RequiredPatchError`` unless the patches ``needed_for`` a feature are in effect.

        Those that their range or guard rules out do not count. Pending ones' targets are imported.
        """
        if not isinstance(feature, str):
            raise TypeError(f"require takes a feature's name, not a {type(feature).__name__}")
        needed = [patch for patch in self.patch_set.ordered if feature in patch.needed_for]
        # In a control run, raising would fail the probe, and so "prove" a patch that does nothing.
        if not needed or env_flag("PATCHKIT_CONTROL_RUN"):
            return
        host, facts = self._host(), dict(self._facts)
        missing: defaultdict[str, list[str]] = defaultdict(list)
        for outcome in self._settle([p for p in needed if is_wanted(p, host, facts)]):
            is_obsolete = self._lifecycle.records[outcome.id].obsolete
            if outcome.status is not Status.APPLIED and not is_obsolete:
                missing[f"{outcome.status}: {outcome.reason}"].append(outcome.id)
        if missing:
            patches = "patches" if sum(map(len, missing.values())) > 1 else "patch"
            causes = "; ".join(f"{', '.join(ids)} ({state})" for state, ids in missing.items())
            raise RequiredPatchError(f"{feature} needs the {patches} {causes}")

    def revert(self) -> Report:
        """Undo every patch, latest first, and cancel the pending ones."""
        with LOCK:
            _active.pop(self, None)
            if not _active:
                self._child_processes.uninstall()
            self._lifecycle.stop()
            for record in reversed(self._lifecycle.records.values()):
                _revert(record)
            self._phase, self._facts, self._settings, self._setting = None, {}, None, None
        report = self.report()
        self._publisher.retract()
        return report

    def digest(self) -> str:
        """A fingerprint of the plan, for the key of any cache of compiled code.

        It is the same in every process and phase that has the same versions and environment.
        """
        from patchkit._static.files.lockfile import read_lock

        reviewed = ""
        if path := self.patch_set.lock_path:
            with suppress(UsageError):  # the patches that it concerns fail, and say why
                reviewed = repr(read_lock(path).sets.get(self.patch_set.name))
        return digest(self.patch_set, self._host(), self._settings or Settings.read(), reviewed)

    def _settle(self, patches: list[Patch]) -> list[Outcome]:
        """Import what the patches wait for. One whose import raises has that in its reason."""
        errors = {}
        for patch in patches:
            with Contained() as importing:
                self._import_targets(patch)
            if importing.error is not None:
                errors[patch.id] = describe_error(importing.error)
        report = self.report()
        return [
            replace(outcome, reason=f"importing its target raised {errors[outcome.id]}")
            if outcome.status is Status.PENDING and outcome.id in errors
            else outcome
            for outcome in (report[patch.id] for patch in patches)
        ]

    def _import_targets(self, patch: Patch) -> None:
        record = self._lifecycle.records[patch.id]
        for other in patch.requires if record.status is Status.PENDING else ():
            self._import_targets(self.patch_set[other])
        for target in (*patch.targets, *patch._during):
            if record.outcome().status is Status.PENDING:
                try:
                    importlib.import_module(target.module)
                except ModuleNotFoundError as error:
                    # One of a tuple target's modules may be missing, but not what it imports.
                    if not f"{target.module}.".startswith(f"{error.name}."):
                        raise

    def _host(self) -> Host:
        setting = self._setting
        return setting.host if setting else find_host(self.patch_set, self._host_version)

    def _deferral(self, patch: Patch) -> str | None:
        if self._phase and self._phase.includes(patch.phase):
            return None
        return f"belongs to the {patch.phase} phase, which this process has not applied"

    def _plan_and_advance(self, deferral: Callable[[Patch], str | None]) -> Changes:
        records = self._lifecycle.records
        _catch_up()
        with LOCK:
            if self._setting is None:
                # After a revert, even what failed or was not needed gets a fresh start.
                for record in records.values():
                    record.status, record.obsolete = Status.SKIPPED, False
        host, settings = self._host(), Settings.read()
        warn_of_doubts(self.patch_set, host, settings, [e.patch_set for e in active_engines()])
        settled = {id: _as_decision(record) for id, record in records.items() if record.is_final}
        plan = make_plan(
            self.patch_set, host, settings, dict(self._facts), settled=settled, deferred=deferral
        )
        added = {
            str(target)
            for patch in self.patch_set
            if patch.change.adds_name and plan[patch.id].may_apply
            for target in patch.targets
        }
        setting = ApplyContext(self.patch_set, host, added, self._number, settings.allow_drift)
        with LOCK:
            _active[self] = None
            self._child_processes.install()
            self._settings, self._setting = settings, setting
            for id, decision in plan.items():
                record = records[id]
                # Another thread may have got further since the plan was made.
                is_due = deferral(record.patch) is None or record.status is not Status.PENDING
                if not (record.is_final or record.effect or id in settled) and is_due:
                    _adopt(record, decision)
        self._publisher.start()
        return self._lifecycle.advance_all(setting)

    def _on_import(self, module: str) -> None:
        if setting := self._setting:
            changes = self._lifecycle.advance_after_import(module, setting)
            self._announce(changes.touched, in_import=True)
            self._raise_for(changes.touched, changes)

    def _announce(self, records: Iterable[PatchRecord], in_import: bool = False) -> list[Outcome]:
        """Rebind copies, then log and publish what is new about the records."""
        with LOCK:
            rebind_copies(WATCHER.is_fresh)
        rebuild_models()
        with LOCK:
            outcomes = [record.outcome() for record in records]
            news = [outcome for outcome in outcomes if self._announced.get(outcome.id) != outcome]
            self._announced.update((outcome.id, outcome) for outcome in news)
            self._publisher.update(news)
        for outcome in news:
            self._log(outcome, in_import)
        return outcomes

    def _log(self, outcome: Outcome, in_import: bool) -> None:
        record = self._lifecycle.records[outcome.id]
        blocked_by = record.blocked_by if outcome.status is Status.SKIPPED else None
        is_off = outcome.status is Status.DISABLED or blocked_by is Verdict.DISABLED
        fields = {"patch": outcome.id, "set": self.patch_set.name, "status": str(outcome.status)}
        if self._is_fatal(record) and not in_import:
            # The exception gives the reason. One raised from an import might be swallowed.
            self._logger.error(
                f"{outcome.id} failed, and the host must not go on without it", **fields
            )
        elif outcome.status is Status.FAILED:
            self._logger.error(str(outcome), **fields)
        elif is_off and record.patch.required:
            self._logger.warning(f"{outcome}; it is required, so output may be wrong", **fields)
        elif outcome.status is Status.DISPLACED or blocked_by is Verdict.FAILED:
            self._logger.warning(str(outcome), **fields)
        elif outcome.warnings:
            self._logger.warning(f"{outcome}, but {'; '.join(outcome.warnings)}", **fields)
        else:
            self._logger.debug(str(outcome), **fields)

    def _is_essential(self, patch: Patch) -> bool:
        return patch.required or (self._settings is not None and self._settings.strict)

    def _is_fatal(self, record: PatchRecord) -> bool:
        return record.status is Status.FAILED and self._is_essential(record.patch)

    def _raise_for(self, records: Iterable[PatchRecord], changes: Changes) -> None:
        if changes.errors:
            raise changes.errors[0]
        if fatal := [record for record in records if self._is_fatal(record)]:
            required = any(record.patch.required for record in fatal)
            cause = "Output would be wrong without it" if required else "PATCHKIT_STRICT is on"
            ids = ",".join(record.patch.id for record in fatal)
            raise RequiredPatchError(
                "".join(f"{record.outcome()}. " for record in fatal)
                + f"{cause}; to go on regardless, set PATCHKIT_DISABLE={ids}"
            )


def active_engines() -> list[Engine]:
    """The engines that have been applied and not reverted, oldest first."""
    return list(_active)


def _catch_up() -> None:
    # If a required patch fails here, its own engine logs that, and raises in `apply`.
    with suppress(RequiredPatchError):
        WATCHER.catch_up()


@atexit.register
def _last_look() -> None:
    """At exit, refresh the report of each engine that has a required patch still pending.

    If its module was loaded past the import hooks, this may be the last chance to log that.
    """
    for engine in active_engines():
        records = engine._lifecycle.records.values()
        if any(record.patch.required and record.status is Status.PENDING for record in records):
            engine.report()


def _as_decision(record: PatchRecord) -> Decision:
    if record.status is Status.FAILED:
        return Decision(Verdict.FAILED)
    # What the host already has does not hold up a group; the lifecycle deals with `requires`.
    return Decision(Verdict.PLANNED)


def _adopt(record: PatchRecord, decision: Decision) -> None:
    record.premature = decision.premature
    if decision.verdict is Verdict.SKIPPED:
        record.skip(decision.reason, decision.blocked_by)
    elif not decision.may_apply:
        record.status, record.reason = Status(decision.verdict.value), decision.reason
    elif record.status is not Status.PENDING:
        record.status, record.reason = Status.PENDING, "is about to be applied"
        record.blocked_by = None


def _revert(record: PatchRecord) -> None:
    before = record.outcome().status
    record.executions.clear()
    try:
        with Contained() as undoing:
            record.withdraw()
    finally:
        if before in _REVERT_REASONS and record.effect is None:
            record.status, record.reason = Status.REVERTED, _REVERT_REASONS[before]
    if undoing.error is not None:
        record.status = Status.FAILED
        record.reason = f"undoing it raised {describe_error(undoing.error)}"


_REVERT_REASONS = {
    Status.APPLIED: "undone by revert",
    Status.PENDING: "cancelled by revert before it was applied",
    Status.DISPLACED: "withdrawn by revert; what had displaced it stays",
}
