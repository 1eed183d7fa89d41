"""Keeps a target's kind: a static method stays one, and so do class methods and properties."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

from patchkit._errors import Contained, Refusal
from patchkit._runtime.attributes.access import Place, is_class
from patchkit._runtime.attributes.callees import may_call
from patchkit._runtime.attributes.wrappers import Function

LruCache = type(functools.lru_cache(len))
_DEEPEST = 100
_TAKE_SELF_FIRST = (FunctionType, LruCache, MethodDescriptorType, WrapperDescriptorType)


def as_replacement(place: Place, original: Any, value: Any) -> Any:
    """Wrap a bare function in the same descriptor type as the class member that it replaces."""
    if not place.in_class:
        return value
    if isinstance(value, functools.cached_property):
        return _cached_property(place, value.func)
    if isinstance(original, classmethod) and type(value) is MethodType and is_class(value.__self__):
        return classmethod(value.__func__)
    if type(value) not in (FunctionType, LruCache):
        return introduce(place, value)
    if place.name == "__new__":
        return staticmethod(value)
    is_implicit = place.name in ("__init_subclass__", "__class_getitem__")
    if is_implicit or isinstance(original, classmethod | ClassMethodDescriptorType):
        return classmethod(value)
    if isinstance(original, property):
        return original.getter(value)
    if isinstance(original, functools.cached_property):
        return _cached_property(place, value)
    if isinstance(original, staticmethod) or (callable(original) and not _binds(original)):
        return staticmethod(value)
    return (
        around(place, original, lambda function: value) if is_custom_descriptor(original) else value
    )


def as_wrapped(place: Place, original: Any, wrap: Callable[[Function], Function]) -> Any:
    """Wrap the function inside ``original``, and put the result in the same descriptor type."""
    if isinstance(original, property) and original.fget is not None:
        return original.getter(wrap(original.fget))
    if isinstance(original, functools.cached_property):
        return _cached_property(place, wrap(original.func))
    if type(original) in (staticmethod, classmethod):
        return type(original)(wrap(original.__func__))
    # The cases below also cover third-party proxies, which report the class of what they wrap.
    if place.in_class and isinstance(original, staticmethod):
        return staticmethod(wrap(original.__get__(None, place.owner)))
    if place.in_class and isinstance(original, classmethod | ClassMethodDescriptorType):
        return classmethod(wrap(_unbound(original, lambda cls: original.__get__(None, cls))))
    if place.in_class and is_custom_descriptor(original):
        return around(place, original, wrap)
    if place.in_class and original is object.__new__:
        return staticmethod(wrap(plain_new))
    _require_function(place, original)
    if not place.in_class or type(original) in _TAKE_SELF_FIRST:
        return wrap(original)
    if not _binds(original):
        return staticmethod(wrap(original))
    return wrap(_unbound(original, lambda self: original.__get__(self, type(self))))


def plain_new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """``object.__new__``, which refuses arguments once a class has had a ``__new__`` of its own."""
    if (args or kwargs) and cls.__init__ is object.__init__:  # type: ignore[misc]
        raise TypeError(f"{cls.__name__}() takes no arguments")
    return object.__new__(cls)


def _require_function(place: Place, original: object) -> None:
    if is_class(original) and not place.is_entry:
        raise Refusal(
            f"{place.name} is a class, and a function in its place would break isinstance and "
            "subclassing (wrap its __init__, or replace it with a subclass)"
        )
    if not callable(original) or hasattr(original.__class__, "__getitem__"):
        raise Refusal(
            f"{place.name} is a {type(original).__name__}, which a function cannot stand in for "
            "(use Replace)"
        )


def _binds(value: object) -> bool:
    return hasattr(type(value), "__get__") and not isinstance(value, MethodType | functools.partial)


def _unbound(descriptor: Any, bind: Callable[[Any], Function]) -> Function:
    """A function that takes ``self`` first and goes through the descriptor's own binding."""

    def call(first: object, /, *args: Any, **kwargs: Any) -> Any:
        return bind(first)(*args, **kwargs)

    async def call_async(first: object, /, *args: Any, **kwargs: Any) -> Any:
        return await bind(first)(*args, **kwargs)

    model = getattr(descriptor, "__func__", descriptor)
    chosen = call_async if inspect.iscoroutinefunction(model) else call
    return functools.update_wrapper(chosen, model, updated=())


def _cached_property(place: Place, function: Function) -> functools.cached_property[Any]:
    cached = functools.cached_property(function)
    cached.__set_name__(place.owner, place.name)
    return cached


def inner_layers(value: object) -> list[object]:
    """A value and everything that it wraps and declares so, outermost first."""
    chain = [value]
    while len(chain) < _DEEPEST and (inner := _inside(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _inside(value: Any) -> object:
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return value.__func__
    if issubclass(kind, property):
        return value.fget
    if issubclass(kind, functools.cached_property | functools.partial):
        return value.func
    if kind is FunctionType:
        inner = vars(value).get("__wrapped__")
        return inner if inner is not None and may_call(value, inner) else None
    with Contained():
        return value.__wrapped__ if hasattr(kind, "__get__") else None
    return None


_ACT_AS_METHODS = (functools.partialmethod, functools.singledispatchmethod)


def is_custom_descriptor(value: object) -> bool:
    """Whether reading it from an instance may give anything, and not just a bound method."""
    is_descriptor = hasattr(type(value), "__get__") and not callable(value)
    return is_descriptor and not issubclass(type(value), _ACT_AS_METHODS)


def introduce(place: Place, descriptor: Any) -> Any:
    """Tell a descriptor its name, as a class statement would."""
    if hasattr(type(descriptor), "__set_name__"):
        descriptor.__set_name__(place.owner, place.name)
    return descriptor


def around(place: Place, original: Any, change: Callable[[Function], Function]) -> Any:
    """A descriptor of the same type as ``original``, built around ``change(its function)``."""
    kind = type(original)
    for function in _state(original).values():
        if type(function) is FunctionType and _is_all_it_takes(place, original, function):
            return introduce(place, kind(change(function)))
    raise Refusal(
        f"{place.name} is a {kind.__name__}, which cannot be built again around another function "
        f"(replace it with a {kind.__name__} or a property)"
    )


def _is_all_it_takes(place: Place, original: Any, function: Function) -> bool:
    """Whether the function alone rebuilds an equal descriptor: no options, nothing cached."""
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
