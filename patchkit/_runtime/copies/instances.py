"""Keeps the instances of a replaced class fit for pickle.

pickle refuses a class whose name leads to another. These go by that name all the same, and load
as whatever it means to the reader, who needs only the standard library for that.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from patchkit._runtime.attributes.access import look_up


def keep_picklable(cls: type) -> None:
    """Let the instances of a class that has been replaced be pickled."""
    copyreg.dispatch_table.setdefault(cls, _reduce)


def let_go(cls: type) -> None:
    """Undo ``keep_picklable``."""
    if copyreg.dispatch_table.get(cls) is _reduce:
        del copyreg.dispatch_table[cls]


def _reduce(instance: object) -> Any:
    cls, recipe = type(instance), instance.__reduce_ex__(4)
    named = look_up(sys.modules.get(cls.__module__), cls.__qualname__.split("."))
    if named is cls or isinstance(recipe, str):
        return recipe
    build, arguments, *rest = recipe
    if build is cls:
        return _ByName(cls), arguments, *rest
    if arguments and arguments[0] is cls:
        return _Builder(build, cls), arguments[1:], *rest
    return recipe


class _ByName:
    """``copy`` calls it, and gets the very class; pickle sends the name."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __call__(self, *arguments: object) -> object:
        return self._cls(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (f"{self._cls.__module__}:{self._cls.__qualname__}",)


class _Builder:
    """The same for a function that takes the class first."""

    def __init__(self, build: Callable[..., object], cls: type) -> None:
        self._build, self._cls = build, cls

    def __call__(self, *arguments: object) -> object:
        return self._build(self._cls, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._build, _ByName(self._cls))
