"""Whether a function can call the one that its ``__wrapped__`` names.

``functools.wraps`` is also used just to borrow a docstring, by an override, a copy or a
replacement. Such a function holds no reference to the other, so it cannot call it.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from patchkit._checks.bytecode import nested, steps_of
from patchkit._runtime.attributes.access import is_class, is_module
from patchkit._runtime.imports.inspection import namespace_of

_MOST_OBJECTS = 5000
_METADATA = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})


def may_call(function: FunctionType, inner: object) -> bool:
    """Whether ``function`` holds any reference through which it could call ``inner``."""
    code = function.__code__
    if code is getattr(inner, "__code__", None) and not function.__closure__:
        return False
    words = _words(code)
    if "__wrapped__" in words:
        return True
    # A method may find it on `self`, where a monkeypatch has put it under another name.
    first = str(getattr(inner, "__qualname__", "")).partition(".")[0]
    owner = getattr(inner, "__globals__", {}).get(first)
    queue: list[Any] = [function, *filter(is_class, [owner])]
    seen = {id(function)}
    for value in queue:
        if value is inner or len(seen) > _MOST_OBJECTS:
            return True
        is_neighbour = type(value) is FunctionType and value.__globals__ is function.__globals__
        named = _words(value.__code__) if is_neighbour else set()
        found = (function.__globals__[word] for word in named & function.__globals__.keys())
        spelled = words - {getattr(inner, "__name__", "")} if value is owner else words
        for other in (*found, *_reached_from(value, spelled)):
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)
    return False


def _words(code: CodeType) -> set[str]:
    return {word for part in nested(code) for word in part.co_names}


def _reached_from(value: Any, words: set[str]) -> Iterator[object]:
    """The objects that a value refers to.

    Of the attributes of a module, a class or a function, only those in ``words`` count.
    """
    if type(value) is FunctionType:
        yield from held_by(value)
    if type(value) is FunctionType or is_module(value) or is_class(value):
        members = vars(value) if is_class(value) else namespace_of(value)
        yield from (members[word] for word in (*words, "__call__") if word in members)
    else:
        yield from (value(),) if type(value) is weakref.ref else gc.get_referents(value)


def held_by(function: FunctionType) -> Iterator[object]:
    """The values in its defaults and its closure that it makes use of."""
    code = function.__code__
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            if name != "__class__" and not _reads_only_metadata(code, name):
                yield cell.cell_contents


def _reads_only_metadata(code: CodeType, name: str) -> bool:
    if not any(_METADATA.intersection(part.co_names) for part in nested(code)):
        return False
    steps = (pair for part in nested(code) for pair in pairwise(steps_of(part)))
    uses = (after for step, after in steps if step == ("LOAD_DEREF", name))
    return all(use.operation == "LOAD_ATTR" and use.argument in _METADATA for use in uses)
