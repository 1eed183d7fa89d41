"""Sends a function's patches along when ``multiprocessing`` sends the function.

pickle sends a function by name, so a spawned process would start in the host's own version. That
it applies its plugins from inside that function is too late for the call that is under way.
"""

from __future__ import annotations

import copyreg
import os
import pickle
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, MethodType
from typing import Any

from patchkit._declare import Target
from patchkit._errors import Contained, RequiredPatchError, describe_error
from patchkit._log import get_logger, warn_once
from patchkit._runtime.applying import records as shared
from patchkit._runtime.applying.installer import ApplyContext
from patchkit._runtime.applying.lifecycle import Lifecycle
from patchkit._runtime.applying.records import PatchRecord
from patchkit._runtime.attributes.access import import_target, loaded_target
from patchkit._runtime.attributes.descriptors import inner_layers
from patchkit._runtime.copies.pydantic_models import rebuild_models
from patchkit._runtime.copies.rebind import rebind_copies
from patchkit._runtime.imports.watcher import WATCHER
from patchkit._runtime.lock import LOCK
from patchkit._runtime.reporting.report import Status

_HOOK = "reducer_override"
_BEHIND: dict[object, object] = {}
"""For each hook of ours, the one whose place it took."""


def install() -> None:
    """Hook into multiprocessing's pickler. A hook that another library has set is still called."""
    if (theirs := vars(ForkingPickler).get(_HOOK)) not in _BEHIND:
        setattr(ForkingPickler, _HOOK, _reducer(theirs))
    copyreg.dispatch_table.setdefault(MethodType, _reduce_method)


def uninstall() -> None:
    """Undo ``install``."""
    if (ours := vars(ForkingPickler).get(_HOOK)) in _BEHIND:
        theirs = _BEHIND.pop(ours)
        setattr(ForkingPickler, _HOOK, theirs) if theirs else delattr(ForkingPickler, _HOOK)
    if copyreg.dispatch_table.get(MethodType) is _reduce_method:
        del copyreg.dispatch_table[MethodType]


def _reducer(theirs: Any) -> Callable[[object, Any], Any]:
    def reduce(pickler: object, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or kind is MethodType or issubclass(kind, BaseProcess):
            with Contained():
                if reduction := _with_patches(value):
                    return reduction
        return theirs(pickler, value) if theirs else NotImplemented

    _BEHIND[reduce] = theirs
    return reduce


def _reduce_method(method: MethodType) -> Any:
    """Pickle a bound method under the name that its class has for it.

    pickle would use the function's own name, which is different for a replacement.
    """
    owner, function = method.__self__, method.__func__
    if getattr(owner, getattr(function, "__name__", ""), None) != method:
        for cls in (*getattr(owner, "__mro__", ()), *type(owner).__mro__):
            for name, member in vars(cls).items():
                is_held = member is function or (
                    type(member) is classmethod and member.__func__ is function
                )
                if is_held and getattr(owner, name) == method:
                    return getattr, (owner, name)
    return method.__reduce__()


def _with_patches(value: Any) -> tuple[Any, ...] | None:
    is_process = isinstance(value, BaseProcess)
    sent = value.run if is_process else value
    function = getattr(sent, "__func__", sent)
    with LOCK:
        applied = shared.applied()
    holders = [(record, target) for record in applied if (target := _place_of(sent, record))]
    if not holders:
        return None
    target = holders[0][1]
    if is_process:
        recipe = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    else:
        outermost, *inner = _functions_at(target)
        depth = None if function is outermost else inner[::-1].index(function)
        recipe = _function_at, (target, depth)
        if sent is not function:
            recipe = _bind, (_Call(*recipe), sent.__self__)
    payloads = _pack(_with_companions([record for record, _ in holders], target, applied), target)
    return _after, (payloads, *recipe[:2]), *recipe[2:]


def _place_of(sent: Any, record: PatchRecord) -> Target | None:
    """The target at which a patch has changed what is being sent, if it has."""
    function = getattr(sent, "__func__", sent)
    is_plain = sent is function and not hasattr(function, "__wrapped__")
    if sent is function and any(function is value for value in record.values):
        return None  # a replacement travels under its own name
    for target in record.patch.targets:
        may_match = not is_plain or target.name == function.__name__
        if may_match and any(function is other for other in _functions_at(target)):
            return target
    return None


def _functions_at(target: Target) -> list[object]:
    return [layer for layer in inner_layers(loaded_target(target)) if type(layer) is FunctionType]


def _with_companions(
    records: list[PatchRecord], target: Target, applied: list[PatchRecord]
) -> list[PatchRecord]:
    """Add the patches that supply the target's class, then their requirements and groups."""
    owners = [Target(target.module, target.path[:n]) for n in range(1, len(target.path))]
    records += [r for r in applied if r not in records and set(r.patch.targets) & set(owners)]
    for record in records:
        patch = record.patch
        records += [
            other
            for other in applied
            if other not in records
            and other.setting
            and record.setting
            and other.setting.engine_number == record.setting.engine_number
            and (
                other.patch.id in patch.requires
                or (patch.group and other.patch.group == patch.group)
            )
        ]
    return records


def _pack(records: list[PatchRecord], target: Target) -> list[_Call]:
    """One pickled payload for each engine. Guards have already run, so they and probes stay out."""
    by_engine: defaultdict[int, list[PatchRecord]] = defaultdict(list)
    settings = {}
    for record in sorted(records, key=lambda record: record.position):
        if setting := record.setting:
            settings[setting.engine_number] = setting
            by_engine[setting.engine_number].append(record)
    payloads = []
    for number, members in sorted(by_engine.items()):
        setting = settings[number]
        patches = [replace(m.patch, guard=None, probe=None, after=(), requires=()) for m in members]
        setting = replace(setting, patch_set=replace(setting.patch_set, patches=patches))
        with Contained() as packing:
            payload = pickle.dumps((setting, {m.patch.id: m.position for m in members}))
            is_required = any(patch.required for patch in patches)
            payloads.append(_Call(_unpack, (payload, os.getpid(), str(target), is_required)))
        if packing.error is not None:
            problem = (
                f"{target} went to another process, where it runs unpatched until that process "
                f"applies the set: the patch cannot be pickled ({type(packing.error).__name__}), "
                "so give it a Ref or a module-level function"
            )
            for member in members:
                member.note(problem)
                warn_once(f"{member.patch.id} applied, but {problem}")
    return payloads


class _Call:
    """An object that unpickles as ``function(*arguments)``, called in the receiving process."""

    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def _after(payloads: object, build: Callable[..., object], arguments: tuple[object, ...]) -> object:
    """Build the object after its patches are applied: pickle loads ``payloads`` first."""
    return build(*arguments)


def _bind(function: Callable[..., object], owner: object) -> MethodType:
    """Make a bound method. pickle cannot refer to ``MethodType`` itself by name."""
    return MethodType(function, owner)


def _function_at(target: Target, depth: int | None) -> object:
    """The target, or the function that lies ``depth`` wrappers above its innermost."""
    found = import_target(target)
    functions = _functions_at(target) or [found]
    return functions[0] if depth is None else functions[max(len(functions) - 1 - depth, 0)]


@cache
def _unpack(
    payload: bytes, sender: int, target: str, is_required: bool
) -> _InheritedPatches | None:
    if sender == os.getpid():
        return None
    with Contained() as opening:
        setting, positions = pickle.loads(payload)
    if opening.error is None:
        return _InheritedPatches(setting, positions)
    problem = f"the patches on {target} did not load here: {describe_error(opening.error)}"
    if is_required:
        raise RequiredPatchError(problem)
    get_logger("patchkit").error(f"{problem}; the host's own code stays")
    return None


class _InheritedPatches:
    """Keeps another process's patches in effect until an engine of this one takes them over."""

    def __init__(self, setting: ApplyContext, positions: dict[str, int]) -> None:
        self._setting = setting
        self._logger = get_logger("patchkit")
        patch_set = setting.patch_set
        self._lifecycle = Lifecycle(patch_set, self._on_import, lambda patch: patch.required)
        with LOCK:
            for id, record in self._lifecycle.records.items():
                record.position, record.is_inherited = positions[id], True
                # What this process has decided for itself stands.
                if all(other.premature for other in shared.namesakes(patch_set.name, record)):
                    record.status, record.premature = Status.PENDING, False
        install()
        self._settle(list(self._lifecycle.advance_all(setting).touched))

    def _on_import(self, module: str) -> None:
        self._settle(list(self._lifecycle.advance_after_import(module, self._setting).touched))

    def _settle(self, records: list[PatchRecord]) -> None:
        with LOCK:
            rebind_copies(WATCHER.is_fresh)
        rebuild_models()
        for record in records:
            if record.status is Status.FAILED:
                if record.patch.required:
                    raise RequiredPatchError(f"{record.outcome()}")
                self._logger.error(str(record.outcome()), set=self._setting.patch_set.name)
