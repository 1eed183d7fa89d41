"""What ``patchkit scan`` runs in its child processes: finds each change, and who made it.

Comparing all of a host after each line would take hours, so the code runs twice. The first run
compares only the end with the start, and gives the suspects. The second compares those after each
line of the plugin, and whenever control passes between the plugin and the host or patchkit.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import operator
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import metadata
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from patchkit._declare import Host, Ref
from patchkit._errors import Contained, describe_error
from patchkit._runtime.attributes.access import ABSENT, is_class, is_module
from patchkit._runtime.engine import active_engines
from patchkit._runtime.imports.inspection import is_importing, namespace_of
from patchkit._runtime.reporting.report import Status
from patchkit._static.report.github import declaration_places

# Python itself sets these in a module or a class, whoever first needs them.
_BOOKKEEPING = frozenset(
    {
        "__abstractmethods__",
        "__annotations__",
        "__annotations_cache__",
        "__slotnames__",
        "__warningregistry__",
        "__builtins__",
        "__spec__",
        "__loader__",
    }
)
_GLOBAL, _MEMBER, _ENTRY = "{}:{}", "{}.{}", "{}[{}]"
_WHILE_IMPORTED = "{} (while it is imported)"
_State = tuple[object, ...]
"""A value, and whatever in it can change in place."""
Suspects = Mapping[str, Collection[str]]
"""By the name of a namespace or a mapping, its keys that differ at the end of a run."""


class Change(NamedTuple):
    """One change to the host that lasts."""

    target: str
    kind: str
    """``replace``, ``add``, ``remove``, ``edit`` (in place) or ``module``."""
    file: str | None
    line: int | None
    patch: str | None = None
    """The id of the declared patch that makes it."""


class Traced(NamedTuple):
    """The outcome of one run."""

    suspects: Suspects | None
    changes: list[Change]
    error: str | None


def run(host: str, code: Sequence[str], suspects: Suspects | None) -> Traced:
    """Import and call the code. With the first run's ``suspects``, this is the second."""
    package = Host(host, None).package
    if importlib.util.find_spec(package) is None:
        return Traced(None, [], f"cannot be scanned: {host} is not installed")
    names = [
        *code,
        *(
            p.value
            for d in metadata.distributions()
            for p in d.entry_points
            if p.group.startswith(f"{package}.")
        ),
    ]
    tracer = _Tracer(
        _HostState(package, suspects), {name.partition(":")[0].partition(".")[0] for name in names}
    )
    threading.settrace(tracer.on_call)
    sys.settrace(tracer.on_call)
    with Contained() as running:
        for name in code:
            Ref(name).resolve()() if ":" in name else importlib.import_module(name)
    is_ours = sys.gettrace() == tracer.on_call
    sys.settrace(None)
    if running.error is not None:
        traceback.print_exception(running.error)
        return Traced(None, [], f"raised {describe_error(running.error)}")
    if not is_ours:
        return Traced(
            None, [], "has replaced or stopped the trace function, so it cannot be followed"
        )
    if suspects is None:
        return Traced(tracer.host.final_suspects(), [], None)
    return Traced(
        None, [*(change for _, change in tracer.made.values()), *_declared(package)], None
    )


class _Watched:
    """A namespace or a mapping of the host's, with what it held when it was last compared."""

    def __init__(self, name: str, live: Any, form: str, only: Collection[str] | None) -> None:
        self.name, self._live, self._form = name, live, form
        self._only = None if form == _ENTRY else only
        self._states = self._read()

    def differences(self) -> Iterator[tuple[Any, _State, _State]]:
        """Each key that has changed since the last call, with its old and its new state."""
        old, new = self._states, self._read()
        self._states = new
        for key in old.keys() | new.keys():
            before, now = old.get(key, (ABSENT,)), new.get(key, (ABSENT,))
            if not (
                _is_same(before, now)
                or key in _BOOKKEEPING
                or _is_imported(f"{self.name}.{key}", now[0])
            ):
                yield key, before, now

    def narrow(self, only: Collection[str]) -> None:
        """From now on, watch only these keys."""
        self._only = only
        self._states = self._read()

    def target(self, key: object) -> str:
        if self._form == _ENTRY:
            is_plain = isinstance(key, str | int)
            key = (
                json.dumps(key, ensure_ascii=False)
                if is_plain
                else getattr(key, "__name__", repr(key))
            )
        return self._form.format(self.name, key)

    def _read(self) -> dict[Any, _State]:
        live = self._live
        if self._only is not None:
            return {key: _state(live[key]) for key in self._only if key in live}
        # Bypass a dict subclass's overrides, which may load entries lazily.
        items = dict.items(live) if issubclass(type(live), dict) else live.items()
        return {key: _state(value) for key, value in list(items)}


class _HostState:
    """The host's modules, classes, module-level objects and mappings, as far as they are loaded."""

    def __init__(self, package: str, suspects: Suspects | None) -> None:
        self.package, self.is_second_run = package, suspects is not None
        self._suspects: dict[str, set[str]] = defaultdict(
            set, {k: set(v) for k, v in (suspects or {}).items()}
        )
        self._seen: dict[int, object] = {}
        self._watched: dict[str, _Watched] = {}
        self._modules: dict[str, object] = {}
        self._module_count = 0
        self._sizes: dict[str, int] = {}
        """The namespace sizes of the modules that were still being imported at the last look."""

    def discover(self) -> None:
        """Start to watch what the host has defined since the last call."""
        names = list(self._sizes)
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            names += [n for n in list(sys.modules) if n not in self._modules and self._is_hosts(n)]
        for name in names:
            module = sys.modules.get(name)
            if name not in self._modules and not _is_imported(name, module):
                continue
            self._modules.setdefault(name, module)
            if len(namespace := namespace_of(module)) != self._sizes.pop(name, None):
                self._watch(name, module, _GLOBAL, again=True)
                if not self.is_second_run:  # the plugin may have changed what it has just defined
                    self._suspect(self._watched[name], _WHILE_IMPORTED.format(name))
            if is_importing(name):
                self._sizes[name] = len(namespace)
            elif self.is_second_run and name in self._watched:
                if keys := self._suspects.get(name):
                    self._watched[name].narrow(keys)
                else:
                    del self._watched[name]

    def differences(self) -> Iterator[tuple[str, _State, _State]]:
        """In the second run, each suspect that has changed since the last call."""
        for watched in self._watched.values():
            yield from ((watched.target(key), *states) for key, *states in watched.differences())  # type: ignore[misc]
        for name in self._suspects.get("", ()):
            before, now = self._modules.get(name, ABSENT), sys.modules.get(name, ABSENT)
            if before is not now and not _is_imported(name, now):
                self._modules[name] = now
                yield name, (before,), (now,)

    def final_suspects(self) -> Suspects:
        """In the first run, all that differs from when it was first seen."""
        for watched in self._watched.values():
            self._suspect(watched, watched.name)
        for name, module in list(sys.modules.items()):
            if self._is_hosts(name) and not _is_imported(name, module):
                self._suspects[""].add(name)
        return dict(self._suspects)

    def _suspect(self, watched: _Watched, under: str) -> None:
        for key, _, _ in watched.differences():
            self._suspects[under].add(str(key))

    def _is_hosts(self, module: object) -> bool:
        return str(module).partition(".")[0] == self.package

    def _watch(self, name: str, holder: Any, form: str, again: bool = False) -> None:
        is_new = id(holder) not in self._seen
        if not (is_new or again):
            return
        self._seen[id(holder)] = holder
        live = (
            holder if form == _ENTRY else vars(holder) if is_class(holder) else namespace_of(holder)
        )
        keys = {
            *self._suspects.get(name, ()),
            *self._suspects.get(_WHILE_IMPORTED.format(name), ()),
        }
        if is_new and (keys or not self.is_second_run):
            self._watched[name] = _Watched(name, live, form, keys if self.is_second_run else None)
        for key, value in list(live.items()) if form != _ENTRY else ():
            inner, kind = form.format(name, key), type(value)
            if str(key).startswith("__") or is_module(value):
                continue
            if issubclass(kind, dict):
                self._watch(inner, value, _ENTRY)
            elif is_class(value):
                if vars(value).get("__module__") == name.partition(":")[0]:
                    self._watch(inner, value, _MEMBER)
            elif form == _GLOBAL and self._is_hosts(kind.__module__):
                self._watch(inner, value, _MEMBER)


class _Tracer:
    """Follows whether the plugin is running. A library's code counts as that of its caller."""

    def __init__(self, host: _HostState, plugins: Collection[str]) -> None:
        self.host = host
        self.made: dict[str, tuple[_State, Change]] = {}
        """By target: its state before the plugin first changed it, and the last change."""
        self._is_plugin = dict.fromkeys(plugins, True) | {host.package: False, "patchkit": False}
        self._stacks: dict[int, list[tuple[str, int] | None]] = defaultdict(lambda: [None])
        """By thread: the file and line of each plugin frame, and ``None`` for other frames."""
        self._lock = threading.RLock()

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        is_plugin = self._is_plugin.get(str(frame.f_globals.get("__name__")).partition(".")[0])
        stack = self._stacks[threading.get_ident()]
        is_generated = frame.f_code.co_filename.startswith("<")  # counts as its caller
        if is_plugin is None or is_generated or not (is_plugin or stack[-1]):
            return None
        self._switch(stack[-1], is_plugin)
        stack.append((frame.f_code.co_filename, frame.f_lineno) if is_plugin else None)
        frame.f_trace_lines = is_plugin and self.host.is_second_run
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        stack = self._stacks[threading.get_ident()]
        if event == "line":
            self._switch(stack[-1], to_plugin=True)
            stack[-1] = frame.f_code.co_filename, frame.f_lineno
        elif event == "return":
            self._switch(stack.pop(), to_plugin=stack[-1] is not None)
        return self._on_event

    def _switch(self, place: tuple[str, int] | None, to_plugin: bool) -> None:
        """Attribute to ``place`` whatever has changed since the last call."""
        with self._lock:
            for target, before, now in self.host.differences() if self.host.is_second_run else ():
                first, _ = self.made.pop(target, (before, None))
                if place and not _is_same(first, now):
                    self.made[target] = first, Change(target, _kind(target, first, now), *place)
            if to_plugin:
                self.host.discover()


def _state(value: Any) -> _State:
    kind = type(value)
    function = value.__func__ if kind in (classmethod, staticmethod) else value
    if type(function) is FunctionType:
        return (
            value,
            function.__code__,
            function.__defaults__,
            *(function.__kwdefaults__ or {}).values(),
        )
    return (value, *value) if kind in (list, set) else (value,)


def _is_same(one: _State, other: _State) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_imported(name: str, value: object) -> bool:
    """Whether the value is the module that Python has loaded under this name."""
    spec = namespace_of(value).get("__spec__") if is_module(value) else None
    return getattr(spec, "name", None) == name and getattr(spec, "loader", None) is not None


def _kind(target: str, before: _State, now: _State) -> str:
    if ":" not in target:
        return "module"
    if before[0] is now[0]:
        return "edit"
    return "add" if before[0] is ABSENT else "remove" if now[0] is ABSENT else "replace"


def _declared(package: str) -> Iterator[Change]:
    for engine in active_engines():
        places, report = declaration_places(engine.patch_set), engine.report()
        for patch in engine.patch_set.ordered:
            change, effect = patch.change, engine._lifecycle.records[patch.id].effect
            target = getattr(getattr(effect, "location", None), "target", patch.targets[0])
            if (
                report[patch.id].status is Status.APPLIED
                and target.module.partition(".")[0] == package
            ):
                kinds = {
                    "module": change.adds_module,
                    "add": change.adds_name,
                    "replace": change.discards_original or change.takes_original_name,
                }
                kind = next((kind for kind, holds in kinds.items() if holds), "edit")
                file, line = places.get(patch.id, (None, None))
                yield Change(str(target), kind, file, line, patch.id)
