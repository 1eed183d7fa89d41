"""One patch's contribution to a slot."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

from patchkit._declare import Target, Tier
from patchkit._runtime.attributes.access import ABSENT, Place
from patchkit._runtime.attributes.descriptors import as_replacement, as_wrapped
from patchkit._runtime.attributes.wrappers import Function, disarm, make_wrapper
from patchkit._runtime.undo.replacements import Site, own_references


@dataclass(eq=False)
class Layer:
    """One patch's value or hook in a slot."""

    label: str
    target: Target
    tier: Tier
    position: tuple[int, int]
    """The engine's number, then the patch's place in its set."""

    value: Any
    aliases: bool
    warnings: list[str] = field(default_factory=list)
    _built: list[tuple[object, object]] = field(default_factory=list)
    _wrappers: list[FunctionType] = field(default_factory=list)

    @cached_property
    def own_references(self) -> set[Site]:
        return own_references(self.value, self.target.module)

    def over(self, place: Place, below: Any) -> Any:
        """What the slot holds with this layer on top of ``below``; the same object each time."""
        if below is ABSENT and self.tier is not Tier.ADD:
            return ABSENT
        for known, result in self._built:
            if known is below:
                return result
        if self.tier is Tier.WRAP:
            result = as_wrapped(place, below, lambda original: self._wrap(place, original))
        else:
            result = as_replacement(place, below, self.value)
        self._built.append((below, result))
        return result

    def disarm(self) -> None:
        for wrapper in self._wrappers:
            disarm(wrapper)

    def _wrap(self, place: Place, original: Function) -> Function:
        wrapper = make_wrapper(self.value, original)
        # pickle finds a function by these names, so they must lead to the wrapper.
        if place.in_module and not (self.aliases and type(original) is FunctionType):
            wrapper.__module__, wrapper.__qualname__ = place.owner.__name__, place.name
        elif place.in_class:
            wrapper.__module__ = place.owner.__module__
            wrapper.__qualname__ = f"{place.owner.__qualname__}.{place.name}"
        self._wrappers.append(wrapper)
        return wrapper
