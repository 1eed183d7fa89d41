"""``Ref``, which names a value without importing it, and stable text for any value."""

from __future__ import annotations

import importlib
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial, partialmethod
from logging import Logger
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from patchkit._declare.target import Target, is_dotted_name
from patchkit._errors import Contained, DeclarationError

_DEEPEST = 5
_MOST_PARTS = 2000


@dataclass(frozen=True)
class Ref:
    """Names an object as ``"module:Qual.name"``, to be imported only when the patch is applied."""

    path: str

    def __post_init__(self) -> None:
        if not (
            isinstance(self.path, str)
            and is_dotted_name(self.module)
            and is_dotted_name(self.qualname)
        ):
            raise DeclarationError(f"Ref: path must be 'module:name', not {self.path!r}")

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def qualname(self) -> str:
        return self.path.partition(":")[2]

    @property
    def symbol(self) -> Target:
        return Target.parse(self.path)

    def resolve(self) -> Any:
        """Import the module and return the object."""
        found: Any = importlib.import_module(self.module)
        for name in self.qualname.split("."):
            found = getattr(found, name)
        return found

    def __str__(self) -> str:
        return self.path


def spell(value: object) -> str:
    """A value as text that is the same in every process: no addresses, no hash order."""
    if isinstance(value, Ref):
        return value.path
    if isinstance(value, Enum):
        return f"{spell(type(value))}.{value.name}"
    if value is None or isinstance(value, str | bytes | int | float | complex | range | PurePath):
        return repr(value)
    if isinstance(value, partial | partialmethod):
        keywords = (f"{name}={spell(given)}" for name, given in sorted(value.keywords.items()))
        return f"partial({', '.join([*map(spell, (value.func, *value.args)), *keywords])})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(spell, value)))}}}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{spell(k)}: {spell(v)}' for k, v in value.items())}}}"
    if isinstance(value, property):
        return spell(value.fget)
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None) or 'builtins'}:{named.__qualname__}"


def state_of(values: tuple[object, ...]) -> str:
    """The values' contents as text, to tell apart closures of one factory or objects of a class."""
    found, queue = [], [(value, 0) for value in values]
    for value, depth in queue:
        with Contained():
            parts = _parts(value)
            found.append(f"{type(value).__name__}/{len(parts)}" if parts else spell(value))
            if depth < _DEEPEST and len(queue) < _MOST_PARTS:
                queue += [(part, depth + 1) for part in parts]
    return " ".join(found)


def _parts(value: Any) -> list[object]:
    kind = type(value)  # isinstance would wake a lazy proxy
    if kind is FunctionType:
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        code = [value.__code__] if value.__name__ == "<lambda>" else []
        return [spell(value), value.__defaults__, value.__kwdefaults__, *code, *cells]
    if kind is CodeType:
        return [value.co_code, value.co_names, value.co_consts]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind in (partial, partialmethod):
        return [value.func, *value.args, value.keywords]
    if kind in (list, tuple):
        return list(value)
    if kind is dict:
        return [part for item in value.items() for part in item]
    if issubclass(kind, type | ModuleType | Enum | Ref | Logger):
        return []
    with suppress(AttributeError):
        return [kind, object.__getattribute__(value, "__dict__")]
    return []
