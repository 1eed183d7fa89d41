"""Moves planned patches to applied, skipped or failed, as their modules arrive.

Several threads, or a hook inside an import of ours, may work on one patch at once. Each does
the slow part without the lock; the first to reach the lock commits, and the others find it done.
"""

from __future__ import annotations

import heapq
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from patchkit._declare import Patch, PatchSet
from patchkit._errors import Refusal, RequiredPatchError, describe_error
from patchkit._log import get_logger
from patchkit._plan import Verdict
from patchkit._runtime.applying import records
from patchkit._runtime.applying.installer import ApplyContext, LiveInstaller, Obsolete
from patchkit._runtime.applying.locate import NotYet, first_module, module_names, waiting_out_cycles
from patchkit._runtime.applying.records import PatchRecord
from patchkit._runtime.attributes.access import ABSENT
from patchkit._runtime.copies.rebind import rebind_copies
from patchkit._runtime.imports.inspection import SecondRuns, spec_of
from patchkit._runtime.imports.watcher import WATCHER
from patchkit._runtime.lock import LOCK
from patchkit._runtime.reporting.report import Status


@dataclass(eq=False)
class Transaction:
    """The patches that are applied together or not at all: a group, or one patch."""

    members: list[PatchRecord] = field(default_factory=list)
    gatherers: set[int] = field(default_factory=set)
    """The threads that are importing the members' modules."""

    @property
    def pending(self) -> list[PatchRecord]:
        return [member for member in self.members if member.status is Status.PENDING]


@dataclass
class Changes:
    """The records that one pass over the pending patches has touched, and its errors."""

    touched: dict[PatchRecord, None] = field(default_factory=dict)
    errors: list[RequiredPatchError] = field(default_factory=list)
    """Raised by other patches, inside the imports that ours made."""


class Lifecycle:
    """Advances one engine's pending patches, in order, as their modules are imported."""

    def __init__(
        self,
        patch_set: PatchSet,
        on_import: Callable[[str], None],
        is_essential: Callable[[Patch], bool],
    ) -> None:
        self._is_essential = is_essential
        self.records = {
            p.id: PatchRecord(p, position) for position, p in enumerate(patch_set.ordered)
        }
        self._on_import = on_import
        self._units: dict[str, Transaction] = {}
        self._dependants: defaultdict[str, list[Transaction]] = defaultdict(list)
        self._by_module: defaultdict[str, dict[Transaction, None]] = defaultdict(dict)
        self._stalled: dict[Transaction, str] = {}
        self._second_runs = SecondRuns()
        groups: defaultdict[str, Transaction] = defaultdict(Transaction)
        for id, record in self.records.items():
            unit = self._units[id] = (
                groups[record.patch.group] if record.patch.group else Transaction()
            )
            unit.members.append(record)
            with LOCK:
                records.register(patch_set.name, record)
            for other in record.patch.requires:
                self._dependants[other].append(unit)

    def advance_all(self, setting: ApplyContext) -> Changes:
        return self._advance(self._units.values(), setting)

    def advance_after_import(self, module: str, setting: ApplyContext) -> Changes:
        if module in WATCHER.run_by_runpy:
            return Changes(dict.fromkeys(self._miss(module, "a script of runpy's", setting)))
        with LOCK:
            units = list(self._by_module.get(module, ()))
            for unit in units:
                self._restart_if_executed_again(unit, module)
            stalled = self._stalled.items()
            units += [unit for unit, name in stalled if not WATCHER.is_half_imported(name)]
        return self._advance(units, setting)

    def judge_second_runs(self, setting: ApplyContext) -> None:
        """Fail or warn the patches whose file has run under another name, as with ``python -m``."""
        for module, other_name in self._second_runs.find(list(self._by_module)).items():
            self._miss(module, other_name, setting)

    def _miss(self, module: str, other_name: str, setting: ApplyContext) -> list[PatchRecord]:
        """Fail or warn the patches of a module that runs as a copy, and return them."""
        problem = f"the file of {module} has run as {other_name}, a copy that no patch reaches"
        units = list(self._by_module.get(module, ()))
        for unit in units:
            for member in unit.members:
                if member.effect and member.effect.module == module:
                    member.note(problem)
                elif member.status is Status.PENDING and first_module(member.patch) == module:
                    self._fail(unit, member, Refusal(problem), setting)
                    # Should the module be imported after all, the patch starts again.
                    member.executions[module] = None
        return [member for unit in units for member in unit.members]

    def stop(self) -> None:
        WATCHER.forget(self._on_import)
        self._by_module.clear()
        self._stalled.clear()

    def _restart_if_executed_again(self, unit: Transaction, module: str) -> None:
        spec = spec_of(module)
        if all(member.executions.get(module, spec) is spec for member in unit.members):
            return
        for member in reversed(unit.members):
            effect = member.effect
            if member.is_final and (effect is None or effect.module):
                member.stale_original = effect.copied_original if effect else ABSENT
                member.withdraw(for_all=True)
                member.status, member.obsolete = Status.PENDING, False
            member.executions.clear()
        rebind_copies(WATCHER.is_fresh)

    def _advance(self, units: Iterable[Transaction], setting: ApplyContext) -> Changes:
        changes = Changes()
        queue = sorted({unit.members[0].position: unit for unit in units}.items())
        queued = {position for position, _ in queue}
        while queue:
            position, unit = heapq.heappop(queue)
            queued.remove(position)
            # Each import made for a group calls back here. Going on would nest those imports.
            if threading.get_ident() in unit.gatherers or not (members := unit.pending):
                continue
            changes.touched.update(dict.fromkeys(members))
            self._attempt(unit, setting, changes)
            for member in members:
                if member.status is Status.PENDING:
                    continue
                for dependant in self._dependants.get(member.patch.id, ()):
                    if (position := dependant.members[0].position) not in queued:
                        queued.add(position)
                        heapq.heappush(queue, (position, dependant))
        return changes

    def _attempt(self, unit: Transaction, setting: ApplyContext, changes: Changes) -> None:
        self._stalled.pop(unit, None)
        if not self._prerequisites_hold(unit):
            return
        members = unit.pending
        if not members:
            return
        member = members[0]
        try:
            for member in members:
                self._watch(unit, member)
            if len(members) > 1:
                self._await_first_module(members)
                try:
                    unit.gatherers.add(threading.get_ident())
                    for member in members:
                        self._import_module(member)
                        self._watch(unit, member)
                finally:
                    unit.gatherers.discard(threading.get_ident())
            for member in members:
                self._apply(unit, member, setting)
                if member.effect and WATCHER.is_late(module := member.effect.module):
                    member.note(
                        f"{module} was loaded past the import hooks, so the patch was applied "
                        "late and earlier calls ran without it"
                    )
        except NotYet as delay:
            if self._postpone(unit, delay):
                self._attempt(unit, setting, changes)
        except KeyboardInterrupt:
            with LOCK:
                self._roll_back(unit)
            raise
        except BaseException as error:
            if isinstance(error, RequiredPatchError):
                changes.errors.append(error)
            if not self._fail(unit, member, error, setting):
                self._attempt(unit, setting, changes)
        else:
            self._conclude(unit)

    def _prerequisites_hold(self, unit: Transaction) -> bool:
        with LOCK:
            needs = [
                (member, self.records[id])
                for member in unit.pending
                for id in member.patch.requires
                if self._units[id] is not unit
            ]
            outcomes = [(member, other, other.outcome().status) for member, other in needs]
            unmet = [entry for entry in outcomes if entry[2] is not Status.APPLIED]
            if not unmet:
                return True
            needy, other, status = min(unmet, key=lambda entry: entry[2] is Status.PENDING)
            reason = f"requires {other.patch.id}, which is {status}"
            for member in unit.pending:
                member.reason = reason if member is needy else _by_group(member, needy, reason)
                if status is not Status.PENDING:
                    blocked_by = Verdict.FAILED if status is Status.FAILED else other.blocked_by
                    member.skip(member.reason, blocked_by)
            return False

    def _watch(self, unit: Transaction, member: PatchRecord) -> None:
        if not member.patch.change.adds_module:
            for name in module_names(member.patch):
                self._by_module[name][unit] = None
                WATCHER.watch(name, self._on_import)
                if name in sys.modules:
                    member.executions[name] = spec_of(name)

    def _await_first_module(self, members: list[PatchRecord]) -> None:
        """Raise ``NotYet`` until the host imports one of the group's modules, to keep it lazy."""
        if any(member.patch.change.adds_module for member in members):
            return
        awaited = [first_module(member.patch) for member in members]
        if all(name and name not in sys.modules for name in awaited):
            raise NotYet(str(awaited[0]))

    def _import_module(self, member: PatchRecord) -> None:
        if member.patch.change.adds_module:
            return
        while member.status is Status.PENDING and (name := first_module(member.patch)):
            if name not in sys.modules:
                with waiting_out_cycles():
                    WATCHER.load(name)
            if WATCHER.is_half_imported(name):
                raise NotYet(name)

    def _apply(self, unit: Transaction, member: PatchRecord, setting: ApplyContext) -> None:
        def is_open() -> bool:
            """Whether the patch is still to be applied. Call it under the lock.

            If another engine has applied the same patch, this shares that engine's effect.
            """
            if member.status is not Status.PENDING or member.effect:
                return False
            member.setting = setting
            return not records.join_repeat(setting.patch_set.name, member)

        with LOCK:
            if not is_open():
                return
        try:
            effect = member.patch.change.prepare(
                LiveInstaller(member.patch, member.position, setting)
            )
        except Obsolete as cause:
            with LOCK:
                if is_open():
                    member.obsolete, member.reason = True, str(cause)
            return
        with LOCK:
            if not is_open():
                return
            member.effect = effect
            try:
                effect.commit(member.stale_original)
            except BaseException:
                member.withdraw()
                raise
            member.stale_original, member.values = ABSENT, records.loaded_values(member.patch)
        effect.after_commit()
        self._watch(unit, member)

    def _conclude(self, unit: Transaction) -> None:
        with LOCK:
            members = unit.pending
            if all(member.effect or member.obsolete for member in members):
                for member in members:
                    if member.effect:
                        member.status, member.reason = Status.APPLIED, ""
                    else:
                        member.status = Status.SKIPPED

    def _postpone(self, unit: Transaction, delay: NotYet) -> bool:
        """Leave a unit pending. True if its module has arrived meanwhile, on another thread."""
        with LOCK:
            if not unit.pending:
                return False
            self._roll_back(unit)
            for member in unit.pending:
                member.reason = str(delay)
            self._by_module[delay.module][unit] = None
            if delay.is_half_imported:
                self._stalled[unit] = delay.module
        WATCHER.watch(delay.module, self._on_import)
        return WATCHER.has_arrived(delay.module)

    def _fail(
        self, unit: Transaction, culprit: PatchRecord, error: BaseException, setting: ApplyContext
    ) -> bool:
        """Fail a unit. False if it only ran into another thread's work on the same patch."""
        cause = str(error) if isinstance(error, Refusal) else describe_error(error)
        goes_on = not any(self._is_essential(member.patch) for member in unit.members)
        stays = "; the host's own code stays" if goes_on else ""
        reason = f"{cause.rstrip('.')}{stays}{_version_hint(culprit, setting)}"
        with LOCK:
            if isinstance(error, Refusal) and culprit.effect and unit.pending:
                return False
            self._roll_back(unit)
            for member in unit.pending:
                member.status = Status.FAILED
                member.reason = (
                    reason if member is culprit else _by_group(member, culprit, "failed")
                )
        if error.__cause__ or not isinstance(error, Refusal):
            get_logger("patchkit").debug(
                f"{culprit.patch.id} raised", exc_info=error.__cause__ or error
            )
        return True

    def _roll_back(self, unit: Transaction) -> None:
        for member in reversed(unit.pending):
            member.withdraw()
            member.obsolete = False


def _by_group(member: PatchRecord, cause: PatchRecord, what: str) -> str:
    return f"is in the group {member.patch.group} with {cause.patch.id}, which {what}"


def _version_hint(record: PatchRecord, setting: ApplyContext) -> str:
    host = setting.host
    if record.patch.versions and host.release is None:
        return f" (if {host.name} is not {record.patch.versions}, set PATCHKIT_HOST_VERSION)"
    return ""
