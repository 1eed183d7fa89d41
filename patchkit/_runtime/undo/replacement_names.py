"""Tells a replacement's own names from the copies of the slot in which it stands.

A wrapper is ours alone, so whoever holds it has a copy. A replacement was known to other modules
before it stood in for anything, and a revert must leave it with those.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from patchkit._runtime.undo.own_references import Site


@dataclass
class Replacement:
    value: Any
    earlier_modules: Collection[str]
    """What was loaded when it landed."""

    unsearched_modules: Collection[str] | None = None
    """Those of them that the search for ``homes`` has left out; ``None`` before that search."""

    homes: set[Site] = field(default_factory=set)

    def is_at_home(self, module: str, site: Site, slot_name: str) -> bool:
        unsearched = self.unsearched_modules
        return (
            site in self.homes
            or not callable(self.value)
            or getattr(self.value, "__name__", None) == site[1] != slot_name
            or module in (self.earlier_modules if unsearched is None else unsearched)
        )


class Replacements:
    def __init__(self) -> None:
        self._by_identity: dict[int, Replacement] = {}
        self._modules: frozenset[str] = frozenset()

    def get(self, value: object) -> Replacement | None:
        return self._by_identity.get(id(value))

    def add(self, value: object) -> None:
        if id(value) not in self._by_identity:
            self._by_identity[id(value)] = Replacement(value, self._loaded_modules())

    def discard(self, value: object) -> None:
        self._by_identity.pop(id(value), None)

    def forget_modules(self) -> None:
        self._modules = frozenset()

    def _loaded_modules(self) -> frozenset[str]:
        """Within a batch, one snapshot serves all the patches that land between two imports."""
        if len(self._modules) != len(sys.modules):
            self._modules = frozenset(sys.modules)
        return self._modules
