"""Raw access to one attribute or mapping entry, with no descriptor or default in between."""

from __future__ import annotations

import importlib
import sys
from collections import UserDict
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, Final

from patchkit._declare import Target
from patchkit._errors import Refusal
from patchkit._runtime.imports.inspection import namespace_of

ABSENT: Final[Any] = type("Absent", (), {"__repr__": lambda self: "<absent>"})()


def is_class(value: object) -> bool:
    """Whether the value is a class, asked without waking a lazy proxy."""
    # isinstance would ask the object for its __class__, which wakes lazy proxies.
    return issubclass(type(value), type)


def is_module(value: object) -> bool:
    """Whether the value is a module, asked without waking a lazy proxy."""
    return issubclass(type(value), ModuleType)


def class_lookup(classes: tuple[type, ...], name: Any) -> Any:
    """The raw member of the first of these classes that has it, or ``ABSENT``."""
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), ABSENT)


def same(left: object, right: object) -> bool:
    """Whether two values are one object, or equal strings: ``os.environ`` makes new ones."""
    return left is right or (type(left) is type(right) is str and left == right)


@dataclass(frozen=True, eq=False)
class Place:
    """One attribute of a module, class or instance, or one entry of a mapping."""

    owner: Any
    name: Any
    is_entry: bool = False

    @property
    def key(self) -> tuple[int, object, bool]:
        return id(self.owner), self.name, self.is_entry

    @property
    def in_class(self) -> bool:
        return not self.is_entry and is_class(self.owner)

    @property
    def in_module(self) -> bool:
        return not self.is_entry and is_module(self.owner)

    def read(self) -> Any:
        """What the owner itself holds."""
        if self.is_entry:
            if (store := store_behind(self.owner)) is not None:
                return dict.get(store, self.name, ABSENT)
            # Not get(), which a mapping with defaults may answer for any key.
            return self.owner[self.name] if self.name in self.owner else ABSENT  # noqa: SIM401
        if self.in_class:
            return vars(self.owner).get(self.name, ABSENT)
        if self._is_member():
            return getattr(self.owner, self.name, ABSENT)
        return namespace_of(self.owner).get(self.name, ABSENT)

    def inherited(self) -> Any:
        return class_lookup(self.owner.__mro__[1:], self.name) if self.in_class else ABSENT

    def visible(self) -> Any:
        """What the owner holds or inherits. This runs none of the host's code."""
        own = self.read()
        return self.inherited() if own is ABSENT else own

    def find(self) -> Any:
        """Like ``visible``, but also asks a module's ``__getattr__`` or an instance's class."""
        found = self.visible()
        if found is ABSENT and not (self.is_entry or self.in_class):
            return getattr(self.owner, self.name, ABSENT)
        return found

    def write(self, value: object) -> None:
        """Store a value, or remove the name for ``ABSENT``."""
        if same(self.read(), value):
            return
        if self.in_class or self._is_member():
            if value is ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, value)
            if self.in_class:
                _recount_abstract_methods(self.owner, self.name)
        else:
            mapping = self.owner if self.is_entry else vars(self.owner)
            if value is ABSENT:
                del mapping[self.name]
            else:
                mapping[self.name] = value
        if not same(self.read(), value):
            raise Refusal(f"its {type(self.owner).__name__} does not keep what is assigned to it")

    def _is_member(self) -> bool:
        """Whether the value lives in ``__slots__`` or a C field instead of a ``__dict__``."""
        if self.is_entry or type(self.owner) is ModuleType:
            return False
        descriptor = class_lookup(type(self.owner).__mro__, self.name)
        return isinstance(descriptor, MemberDescriptorType | GetSetDescriptorType)


def _recount_abstract_methods(cls: type, name: str) -> None:
    """Update ``__abstractmethods__`` of a class and its subclasses after ``name`` has changed.

    Python computes it only when it builds the class.
    """
    if isinstance(abstract := vars(cls).get("__abstractmethods__"), frozenset):
        is_abstract = (
            getattr(class_lookup(cls.__mro__, name), "__isabstractmethod__", False) is True
        )
        if is_abstract != (name in abstract):
            cls.__abstractmethods__ = abstract ^ {name}  # type: ignore[attr-defined]
        subclass: type
        for subclass in type.__subclasses__(cls):
            _recount_abstract_methods(subclass, name)


def look_up(owner: object, path: Iterable[str]) -> Any:
    """Follow attribute names without running any of the host's code."""
    for name in path:
        owner = Place(owner, name).visible()
    return owner


def loaded_target(target: Target) -> Any:
    """What a target holds now, raw; ``ABSENT`` if it or its module is not there."""
    found = look_up(sys.modules.get(target.module), target.path)
    if target.is_entry and found is not ABSENT:
        return Place(found, target.key, is_entry=True).visible()
    return found


def import_target(target: Target) -> Any:
    """What the host's own code would get from a target, with its module imported."""
    found: Any = importlib.import_module(target.module)
    for name in target.path:
        found = getattr(found, name)
    return Place(found, target.key, is_entry=True).visible() if target.is_entry else found


def store_behind(mapping: Any) -> dict[Any, Any] | None:
    """The dict behind a mapping that overrides ``__getitem__`` but stores values as usual."""
    kind = type(mapping)
    if kind is dict or not issubclass(kind, dict | UserDict):
        return None
    reads, *others = (_is_own(kind, m) for m in ("__getitem__", "__setitem__", "__contains__"))
    if not reads or any(others):
        return None
    store: dict[Any, Any] = mapping.data if issubclass(kind, UserDict) else mapping
    return store


def remembers(mapping: Any) -> bool:
    """Whether the mapping's ``__getitem__`` may cache the values that it builds."""
    read = type(mapping).__getitem__
    if store_behind(mapping) is None:
        return False
    if type(read) is not FunctionType or hasattr(read, "__wrapped__"):
        return True
    import dis

    steps = dis.get_instructions(read)
    return any(
        s.opname in ("STORE_ATTR", "STORE_SUBSCR") or s.argval == "setdefault" for s in steps
    )


def _is_own(kind: type, method: str) -> bool:
    owner = next(cls for cls in kind.__mro__ if method in vars(cls))
    return owner.__module__ not in ("builtins", "collections")
