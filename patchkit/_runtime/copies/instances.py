"""Keeps the instances of a replaced class picklable.

pickle refuses a class whose name now leads to another class. These instances are pickled under that
name anyway, and load as whatever class it names in the reading process, which needs only the
standard library for that.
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
    """Stands for a class: ``copy`` calls it to build that class, and pickle sends its name."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __call__(self, *arguments: object) -> object:
        return self._cls(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (f"{self._cls.__module__}:{self._cls.__qualname__}",)


class _Builder:
    """Like ``_ByName``, for a function that takes the class as its first argument."""

    def __init__(self, build: Callable[..., object], cls: type) -> None:
        self._build, self._cls = build, cls

    def __call__(self, *arguments: object) -> object:
        return self._build(self._cls, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._build, _ByName(self._cls))
