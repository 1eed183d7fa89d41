"""Tells the engines when a module has been executed.

wrapt's post-import hooks do the ordinary work. They fire once, never for a reload or a namespace
package, and too early for a half-imported module; this module fills those gaps. A module that is
loaded past every finder is caught up with at the next import, or when an engine asks.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from patchkit._errors import RequiredPatchError
from patchkit._runtime.imports.inspection import (
    OwnFinder,
    ask_finders,
    free_orphaned_imports,
    has_run,
    import_locks,
    is_importing,
    spec_of,
)
from patchkit._runtime.lock import LOCK

Listener = Callable[[str], None]


class Watcher(OwnFinder):
    """The ``sys.meta_path`` finder that calls listeners when a module's body has run."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[Listener]] = {}
        self._armed: set[str] = set()
        self._executed: list[str] = []
        self._awaited: set[str] = set()
        self._late: list[str] = []
        self._asking: set[tuple[int, str]] = set()
        self._importing_at_fork: set[str] = set()
        self.run_by_runpy: set[str] = set()

    def watch(self, name: str, listener: Listener) -> None:
        """Call ``listener(name)`` whenever the module's body has run, from now on."""
        if name not in sys.modules:
            # Import wrapt here: find_spec holds the import lock, and may be serving wrapt's
            # imports.
            self.load("wrapt")
        with LOCK:
            listeners = self._listeners.setdefault(name, [])
            is_new = listener not in listeners
            if is_new:
                listeners.append(listener)
                self.install()
        if is_new and name not in sys.modules:
            _let_other_thread_register(name)
        if not self.has_arrived(name):
            self._awaited.add(name)
        if self.is_half_imported(name):
            _report_end_of_import(spec_of(name))

    def forget(self, listener: Listener) -> None:
        with LOCK:
            self._listeners = {
                name: remaining
                for name, listeners in self._listeners.items()
                if (remaining := [other for other in listeners if other != listener])
            }
            self._awaited.intersection_update(self._listeners)
            if not self._listeners:
                self.uninstall()

    def is_half_imported(self, name: str) -> bool:
        # importlib's `_initializing` flag is still set while the hooks run.
        return is_importing(name) and name not in self._executed

    def has_arrived(self, name: str) -> bool:
        return sys.modules.get(name) is not None and not self.is_half_imported(name)

    def is_fresh(self, name: str) -> bool:
        """Whether the module's body has run but its importer has yet to see it."""
        return name in self._executed and is_importing(name)

    def is_late(self, name: str | None) -> bool:
        """Whether the module is being reported late, after its importer has already got it."""
        return name in self._late

    def catch_up(self) -> None:
        """Report the modules that have been loaded by a route that passes no hook of ours."""
        for name in self._overdue():
            self._late.append(name)
            try:
                self.notify(name)
            finally:
                self._late.remove(name)

    def _overdue(self) -> list[str]:
        present = sys.modules.keys() & self._awaited
        for name in filter(self.is_half_imported, present):
            _report_end_of_import(spec_of(name))
        return sorted(filter(has_run, present))

    def import_ended(self, name: str) -> None:
        if name in self._awaited:
            self.notify(name)
        self.catch_up()

    def load(self, name: str) -> None:
        """Import a module, or wait for the thread that is doing so, if that thread still exists."""
        if not (name in self._importing_at_fork and is_importing(name)):
            # Unlike import_module, this settles for the half-imported module in a deadlock.
            __import__(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_watched = name in self._listeners
        # Nothing can be applied under the import lock, so overdue modules are reported when this
        # import ends.
        if not (self._overdue() or is_watched):
            return None
        if is_watched and name not in sys.modules:
            self._arm(name)
        question = threading.get_ident(), name
        if question in self._asking:
            return None  # a finder that we have asked is asking all the others in turn
        try:
            self._asking.add(question)
            spec = ask_finders(name, path, target, but=Watcher)
        finally:
            self._asking.discard(question)
        if spec is not None and is_watched and _is_for_runpy(name):
            spec.loader = _RunpyLoader(spec.loader)  # type: ignore[assignment]
        elif spec is not None and (spec.loader is None or target is None):
            # Do this even if wrapt has a hook, since another finder may answer before wrapt's.
            _report_end_of_import(spec)
        elif spec is not None and is_watched:
            spec.loader = _ReloadLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _arm(self, name: str) -> None:
        self._awaited.add(name)
        if name not in self._armed:
            import wrapt

            self._armed.add(name)
            wrapt.register_post_import_hook(lambda module: self._fired(name), name)

    def _fired(self, name: str) -> None:
        self._armed.discard(name)
        self.notify(name)

    def notify(self, name: str) -> None:
        if name not in sys.modules:
            return
        self._awaited.discard(name)
        self._executed.append(name)
        try:
            self.call_listeners(name)
        finally:
            self._executed.remove(name)

    def call_listeners(self, name: str) -> None:
        failures = []
        for listener in tuple(self._listeners.get(name, ())):
            try:
                listener(name)
            except RequiredPatchError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def after_fork(self) -> None:
        if self._listeners:
            self._importing_at_fork = set(filter(is_importing, list(sys.modules)))
            free_orphaned_imports()


class _ReloadLoader:
    """Stands in for a module's loader for the length of one reload."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__spec__.name
        self._loader.exec_module(module)
        WATCHER.notify(name)


class _RunpyLoader(_ReloadLoader):
    """Tells the listeners that runpy is about to run a copy of the module."""

    def get_code(self, name: str) -> Any:
        WATCHER.run_by_runpy.add(name)
        try:
            WATCHER.call_listeners(name)
        finally:
            WATCHER.run_by_runpy.discard(name)
        return self._loader.get_code(name)


def _is_for_runpy(name: str) -> bool:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 8):
        if frame.f_globals.get("__name__") == "runpy":
            return frame.f_locals.get("mod_name") == name and "spec" not in frame.f_locals
    return False


class _ReportingSpec(ModuleSpec):
    """A spec that tells the watcher when its import ends, and then becomes a plain spec again.

    A module that is already running is past every finder and loader. The only thing still to come
    is that importlib clears the spec's ``_initializing`` flag.
    """

    def __setattr__(self, attribute: str, value: object) -> None:
        try:
            if attribute == "_initializing" and not value:
                object.__setattr__(self, "__class__", ModuleSpec)
                WATCHER.import_ended(self.name)
        except RequiredPatchError:
            # Drop the module as any failed import does, so that a retry cannot get it unpatched.
            sys.modules.pop(self.name, None)
            raise
        finally:
            object.__setattr__(self, attribute, value)


def _report_end_of_import(spec: ModuleSpec) -> None:
    if type(spec) is ModuleSpec:
        spec.__class__ = _ReportingSpec


def _let_other_thread_register(name: str) -> None:
    """Wait briefly for an import that has passed the finders but is not yet in ``sys.modules``."""
    for _ in range(100):
        reference = import_locks().get(name)
        owner = getattr(reference and reference(), "owner", None)
        if name in sys.modules or owner in (None, threading.get_ident()):
            return
        time.sleep(0.001)


WATCHER = Watcher()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHER.after_fork)
