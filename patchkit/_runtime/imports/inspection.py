"""Questions about modules, answered without importing them."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from patchkit._errors import Contained

_module_namespace = vars(ModuleType)["__dict__"].__get__
_IMPORTLIB = vars(sys.modules["_frozen_importlib"])


class OwnFinder:
    """Marks patchkit's entries in ``sys.meta_path``."""

    def install(self) -> None:
        finders: list[Any] = sys.meta_path
        if self not in finders[:2] or type(finders) is not _MetaPath:
            # A new list, because another thread may be walking the old one.
            sys.meta_path = _MetaPath([self, *(other for other in finders if other is not self)])

    def uninstall(self) -> None:
        finders: list[Any] = sys.meta_path
        if self in finders:
            others = [other for other in finders if other is not self]
            is_needed = any(isinstance(other, OwnFinder) for other in others)
            sys.meta_path = _MetaPath(others) if is_needed else others


class _MetaPath(list[Any]):
    """A ``sys.meta_path`` that shows importlib our finders first, whatever their position.

    Everyone else sees the list as it is, because some remove their finder by its position.
    """

    _sorted: tuple[list[Any], list[Any]] = [], []

    def __iter__(self) -> Iterator[Any]:
        if sys._getframe(1).f_globals is not _IMPORTLIB:
            return super().__iter__()
        finders = self[:]
        if finders != self._sorted[0]:  # cached, since every import runs this
            self._sorted = finders, sorted(finders, key=lambda f: not isinstance(f, OwnFinder))
        return iter(self._sorted[1])


def namespace_of(holder: object) -> dict[str, Any]:
    """An object's own ``__dict__``, read without waking a lazy module."""
    try:
        if issubclass(type(holder), ModuleType):
            # A subclass may have made __dict__ a property that imports.
            namespace = _module_namespace(holder)
        else:
            namespace = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return namespace if isinstance(namespace, dict) else {}


def spec_of(name: str) -> Any:
    """The ``__spec__`` of a loaded module, or ``None``."""
    return namespace_of(sys.modules.get(name)).get("__spec__")


def is_importing(name: str) -> bool:
    """Whether a module's body is still running."""
    return getattr(spec_of(name), "_initializing", False) is True


def has_run(name: str) -> bool:
    """Whether a module's body has run to its end, whoever ran it. A lazy module's has not."""
    namespace = namespace_of(sys.modules.get(name))
    if sys.modules.get(name) is None or is_importing(name):
        return False
    if "__builtins__" not in namespace:
        return not str(namespace.get("__file__")).endswith(".py")
    return not any(
        f.f_globals is namespace and f.f_code.co_name == "<module>" for f in running_frames()
    )


def running_frames() -> Iterator[FrameType]:
    """Every frame on every thread's stack."""
    for top in sys._current_frames().values():
        yield from (frame for frame, _ in traceback.walk_stack(top))


class SecondRuns:
    """Finds the modules whose file has also, or only, been run under another name."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._keys_by_file: dict[str, list[str]] = {}
        self._files: dict[str, str | None] = {}

    def find(self, names: Collection[str]) -> dict[str, str]:
        for key in set(sys.modules) - self._seen:
            self._seen.add(key)
            file = namespace_of(sys.modules.get(key)).get("__file__")
            if type(file) is str:
                self._keys_by_file.setdefault(file, []).append(key)
        # runpy runs a file in a namespace that is in sys.modules only briefly, or never.
        running = [f.f_globals for f in running_frames() if f.f_code.co_name == "<module>"]
        found: dict[str, str] = {}
        for name in names:
            if name not in self._files:
                with Contained():
                    self._files[name] = find(name).origin
            file, own = self._files.get(name), namespace_of(sys.modules.get(name))
            keys = self._keys_by_file.get(file or "", ())
            # A lazy loader may put several modules under one key in turn, so recheck __file__.
            for namespace in (*running, *(namespace_of(sys.modules.get(key)) for key in keys)):
                is_its_file = file and namespace.get("__file__") == file
                # Neither an alias nor the placeholder that it leaves counts as a second run.
                is_other = namespace is not own and namespace.get("__name__") != name
                if is_its_file and is_other and "__builtins__" in namespace:
                    found[name] = str(namespace.get("__name__"))
        return found


def import_locks() -> dict[str, Any]:
    """Weak references to the locks of the imports that are under way, by module name."""
    return dict(_lock_table())


def free_orphaned_imports() -> None:
    """Release, in a forked child, the import locks of threads that the fork has lost."""
    for name, reference in import_locks().items():
        if name not in sys.modules and getattr(reference(), "owner", None) != threading.get_ident():
            _lock_table().pop(name, None)


def _lock_table() -> dict[str, Any]:
    locks: dict[str, Any] = _IMPORTLIB.get("_module_locks", {})
    return locks


def ask_finders(
    name: str,
    path: Sequence[str] | None,
    target: ModuleType | None = None,
    *,
    but: type = OwnFinder,
) -> ModuleSpec | None:
    """A module's spec from the finders in ``sys.meta_path``, except those of the class ``but``."""
    for finder in sys.meta_path:
        if not isinstance(finder, but) and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


@dataclass(frozen=True)
class Found:
    """The longest leading part of a module path that exists."""

    name: str = ""
    search_path: tuple[str, ...] | None = None
    origin: str | None = None

    @property
    def is_package(self) -> bool:
        return self.search_path is not None

    @property
    def is_leftover(self) -> bool:
        """A folder without modules, as an upgrade leaves behind around a ``__pycache__``."""
        return (
            self.origin is None
            and bool(self.search_path)
            and not any(any(Path(folder).rglob("*.py")) for folder in self.search_path or ())
        )


def find(name: str) -> Found:
    """Follow a module path as far as it goes; ``importlib.util.find_spec`` would import parents."""
    module = sys.modules.get(name)
    if module is not None:
        namespace = namespace_of(module)
        return Found(name, _as_tuple(namespace.get("__path__")), namespace.get("__file__"))
    parent_name, _, tail = name.rpartition(".")
    parent = find(parent_name) if parent_name else Found()
    is_blocked = name in sys.modules and sys.modules.get(name) is None
    if is_blocked or parent.name != parent_name or (parent_name and not parent.is_package):
        return parent
    if not parent_name or parent_name in sys.modules:
        spec = ask_finders(name, parent.search_path)
    else:
        # Given the full name, a namespace package would look for its parent in sys.modules.
        spec = PathFinder.find_spec(tail, parent.search_path)
    if spec is None:
        return parent
    return Found(name, _as_tuple(spec.submodule_search_locations), spec.origin)


def _as_tuple(search_path: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if search_path is None else tuple(search_path)
