"""Facts read from live objects, through raw ``__dict__`` so that no code of the host runs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from patchkit._checks.bytecode import mentions, methods_provide, self_use
from patchkit._checks.facts import Form, Routine
from patchkit._checks.findings import nearest
from patchkit._checks.subclasses import Override, SubclassInfo
from patchkit._declare import Target

_ABSENT = object()
_KERNEL_MODULES = ("triton.runtime.jit", "triton.runtime.interpreter")
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def routine_of(value: object) -> Routine | None:
    """Describe a function, method, property or class; other objects have no signature to trust."""
    if isinstance(value, type):
        return Routine("class", _constructor(value))
    if isinstance(value, classmethod):
        return _function(value.__func__, "classmethod")
    if isinstance(value, staticmethod):
        return _function(value.__func__, "staticmethod")
    if isinstance(value, property):
        return _function(value.fget, "property")
    if isinstance(value, cached_property):
        return _function(value.func, "property")
    if isinstance(value, BuiltinFunctionType | MethodType | partial):
        # These do not bind when they are read from a class.
        return Routine("staticmethod", _signature(value), inspect.iscoroutinefunction(value))
    if type(value).__module__ in _KERNEL_MODULES:
        return _function(_raw(value, "fn"), "function")
    return _function(value, "function")


def _function(value: object, form: Form) -> Routine | None:
    functions = [layer for layer in _layers(value) if type(layer) is FunctionType]
    if not functions:
        return None
    # A wrapper with parameters of its own decides which calls work, whatever it claims to wrap.
    closed = (function for function in functions if not function.__code__.co_flags & _VARIADIC)
    function = next(closed, functions[-1])
    # An async generator is not awaited, so a plain function that returns one stands in for it.
    is_async = [inspect.iscoroutinefunction(function) for function in functions]
    exact = is_async[0] or not any(is_async)
    return Routine(form, _signature(function), any(is_async), exact, function.__code__)


def _layers(value: object) -> Iterator[object]:
    """A callable and, from the outside in, those that it says it wraps."""
    seen = set()
    while value is not _ABSENT and id(value) not in seen:
        seen.add(id(value))
        yield value
        value = _raw(value, "__wrapped__")


def _constructor(cls: type) -> inspect.Signature | None:
    if isinstance(inspect.getattr_static(type(cls), "__call__"), FunctionType):
        return None
    for base in cls.__mro__:
        for name in ("__init__", "__new__"):
            if name in vars(base):
                routine = routine_of(vars(base)[name])
                return routine.signature if routine and routine.code else None
    return None


def _signature(value: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(value, follow_wrapped=type(value) is not FunctionType)
    except (TypeError, ValueError):
        return None


def _raw(owner: object, name: str) -> object:
    if issubclass(type(owner), FunctionType | ModuleType):  # isinstance would believe a proxy
        return object.__getattribute__(owner, "__dict__").get(name, _ABSENT)
    return inspect.getattr_static(owner, name, _ABSENT)


def subclass_info(cls: type, host_package: str) -> SubclassInfo:
    """A class's overrides of the host's methods, and the abstract methods that it leaves."""
    hosts = [c for c in cls.__mro__ if str(c.__module__).partition(".")[0] == host_package]
    overrides = []
    for name in dict.fromkeys(name for base in hosts for name in vars(base)):
        ours, theirs = (next(c for c in order if name in vars(c)) for order in (cls.__mro__, hosts))
        if ours not in hosts:
            new, original = routine_of(vars(ours)[name]), routine_of(vars(theirs)[name])
            if new and original and "class" not in (new.form, original.form):
                overrides.append(Override(f"{theirs.__name__}.{name}", new, original))
    return SubclassInfo(overrides, sorted(vars(cls).get("__abstractmethods__", ())))


class LiveClass:
    """The attributes of a class, its bases and its loaded subclasses."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self.name = cls.__name__

    def provides(self, attribute: str) -> bool | None:
        mro = self._cls.__mro__
        if any(attribute in _declared(cls) for cls in (*mro, *inspect.getmro(type(self._cls)))):
            return True
        if any(_intercepts(cls) for cls in mro):
            return None
        found = methods_provide(_methods(mro), attribute)
        if found is False:
            subclasses = list(_subclasses(self._cls))
            declared = any(attribute in _declared(cls) for cls in subclasses)
            return declared or bool(methods_provide(_methods(subclasses), attribute))
        return found

    def lacks_private_method(self, name: str) -> bool:
        mro = self._cls.__mro__
        keepers = [cls for cls in mro if _intercepts(cls)]
        if not keepers or not all(map(_only_looks_up, keepers)):
            return False
        others = [cls for cls in (*mro, *_subclasses(self._cls)) if cls not in keepers]
        methods = list(_methods(others))
        if any(name in _declared(cls) for cls in others):
            return False
        unmentioned = not any(mentions(code, name) for code in (*methods, *_methods(keepers)))
        return unmentioned and methods_provide(methods, name) is False

    def attributes(self) -> set[str]:
        mro = self._cls.__mro__
        declared = {name for cls in mro for name in _declared(cls)}
        return declared.union(*(self_use(code).sets for code in _methods(mro)))


def _declared(cls: type) -> set[str]:
    annotations = vars(cls).get("__annotations__")
    if sys.version_info >= (3, 14) and annotations is None:
        import annotationlib

        # They are computed on demand. As strings, no name in them is looked up.
        annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    return {*vars(cls), *(annotations if isinstance(annotations, dict) else ())}


def _intercepts(cls: type) -> bool:
    """Whether instances may have any attribute at all."""
    if cls in (ModuleType, SimpleNamespace) or "__getattr__" in vars(cls):
        return True
    return isinstance(vars(cls).get("__getattribute__"), FunctionType)


def _only_looks_up(cls: type) -> bool:
    """Whether its ``__getattr__`` invents nothing: it searches the instance's tables, or raises."""
    fallback = vars(cls).get("__getattr__")
    if not isinstance(fallback, FunctionType) or "__getattribute__" in vars(cls):
        return False
    names = set(fallback.__code__.co_names)
    return names - {"type", "__name__"} == {"__dict__", "AttributeError"}


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _methods(classes: Iterable[type]) -> Iterator[CodeType]:
    seen: set[int] = set()
    for cls in classes:
        for member in list(vars(cls).values()):
            yield from _codes(member, seen)


def _codes(value: object, seen: set[int]) -> Iterator[CodeType]:
    """The code behind a class member, through descriptors and the closures of decorators."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[object] = []
    kind = type(value)
    if isinstance(value, FunctionType):
        yield value.__code__
        inner = [_raw(value, "__wrapped__"), *_enclosed_functions(value)]
    elif issubclass(kind, classmethod | staticmethod):
        inner = [value.__func__]  # type: ignore[attr-defined]
    elif issubclass(kind, property):
        inner = [value.fget, value.fset]  # type: ignore[attr-defined]
    elif issubclass(kind, cached_property | partialmethod):
        inner = [value.func]  # type: ignore[attr-defined]
    elif callable(value) and not issubclass(kind, type):
        inner = [_raw(value, "__wrapped__")]
    for part in inner:
        yield from _codes(part, seen)


def _enclosed_functions(function: FunctionType) -> Iterator[FunctionType]:
    for cell in function.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:
            continue
        if type(contents) is FunctionType:
            yield contents


def module_code(value: object) -> Iterator[CodeType]:
    """The code of the functions that share a module with the one behind ``value``."""
    for name in ("__func__", "fget", "func"):
        value = getattr(value, name, value)
    function = list(_layers(value))[-1]
    if isinstance(function, FunctionType):
        for member in list(function.__globals__.values()):
            if type(member) is FunctionType and member.__globals__ is function.__globals__:
                yield member.__code__


def loaded(symbol: Target) -> bool | None:
    """Whether the modules imported so far have the symbol; ``None`` where they cannot tell."""
    module = sys.modules.get(symbol.module)
    if module is None:
        return None
    owner: object = module
    for depth, name in enumerate(symbol.path, start=1):
        member = _raw(owner, name)
        if member is _ABSENT:
            return _without_slot(owner, name, last=depth == len(symbol.path))
        owner = member
    if not symbol.is_entry:
        return True
    if not isinstance(owner, Mapping):
        return None
    return True if symbol.key in owner else (None if _is_loading(module) else False)


def _without_slot(owner: object, name: str, last: bool) -> bool | None:
    if isinstance(owner, type):
        provided = LiveClass(owner).provides(name)
        return provided if last or not provided else None
    if type(owner) is ModuleType and not _is_loading(owner):
        # A package gains its submodules as they are imported.
        return None if {"__getattr__", "__path__"} & vars(owner).keys() else False
    return None


def _is_loading(module: ModuleType) -> bool:
    return bool(getattr(_raw(module, "__spec__"), "_initializing", False))


def nearest_loaded(symbol: Target) -> str | None:
    """The loaded name or key that comes closest to the symbol's first missing part."""
    owner: object = sys.modules.get(symbol.module)
    if owner is None:
        return None
    for name in symbol.path:
        if _raw(owner, name) is _ABSENT:
            return nearest(name, dir(owner))
        owner = _raw(owner, name)
    return nearest(symbol.name, map(str, owner)) if isinstance(owner, Mapping) else None
