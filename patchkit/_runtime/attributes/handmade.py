"""Descriptors that the host has written itself, such as a ``classproperty``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from patchkit._errors import Contained, Refusal
from patchkit._runtime.attributes.access import Place
from patchkit._runtime.attributes.wrappers import Function

_ACT_AS_METHODS = (functools.partialmethod, functools.singledispatchmethod)


def is_handmade(value: object) -> bool:
    """Whether reading it from an instance may give anything, and not just a bound method."""
    is_descriptor = hasattr(type(value), "__get__") and not callable(value)
    return is_descriptor and not issubclass(type(value), _ACT_AS_METHODS)


def introduce(place: Place, descriptor: Any) -> Any:
    """Tell a descriptor its name, as a class statement would."""
    if hasattr(type(descriptor), "__set_name__"):
        descriptor.__set_name__(place.owner, place.name)
    return descriptor


def around(place: Place, original: Any, change: Callable[[Function], Function]) -> Any:
    """A descriptor like ``original``, around what ``change`` makes of the function inside it."""
    kind = type(original)
    for function in _state(original).values():
        if type(function) is FunctionType and _is_all_it_takes(place, original, function):
            return introduce(place, kind(change(function)))
    raise Refusal(
        f"{place.name} is a {kind.__name__}, which cannot be built again around another function "
        f"(replace it with a {kind.__name__} or a property)"
    )


def _is_all_it_takes(place: Place, original: Any, function: Function) -> bool:
    """Whether the function alone makes its equal: there are no options, and nothing is cached."""
    with Contained():
        return _state(introduce(place, type(original)(function))) == _state(original)
    return False


def _state(descriptor: object) -> dict[str, object]:
    members = (m for cls in type(descriptor).__mro__ for m in vars(cls).values())
    slots = {
        member.__name__: getattr(descriptor, member.__name__, None)
        for member in filter(inspect.ismemberdescriptor, members)
    }
    return slots | getattr(descriptor, "__dict__", {})
