"""Mappings that give something other than what they store, such as an instance of it."""

from __future__ import annotations

from collections import UserDict
from types import FunctionType
from typing import Any


def store_behind(mapping: Any) -> dict[Any, Any] | None:
    """The dict that a mapping fills as it is told, but reads through a method of its own."""
    kind = type(mapping)
    if kind is dict or not issubclass(kind, dict | UserDict):
        return None
    reads, *others = (_is_own(kind, m) for m in ("__getitem__", "__setitem__", "__contains__"))
    if not reads or any(others):
        return None
    store: dict[Any, Any] = mapping.data if issubclass(kind, UserDict) else mapping
    return store


def remembers(mapping: Any) -> bool:
    """Whether reading an entry may keep what it builds, and go on giving that."""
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
