"""What a patch does to its target."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchkit._declare.target import is_dotted_name
from patchkit._errors import DeclarationError


@dataclass(frozen=True)
class Ref:
    """Names an object as ``"module:Qual.name"``, to be imported only when the patch lands."""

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

    def resolve(self) -> Any:
        """Import the module and return the object."""
        found: Any = importlib.import_module(self.module)
        for name in self.qualname.split("."):
            found = getattr(found, name)
        return found

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class Replace:
    """Swap a function, method, property, class, constant or mapping entry that must exist."""

    value: object


@dataclass(frozen=True)
class Wrap:
    """Call ``hook(original, *args, **kwargs)`` in the target's place, a method's ``self`` first."""

    hook: Callable[..., Any] | Ref

    def __post_init__(self) -> None:
        if not (isinstance(self.hook, Ref) or callable(self.hook)):
            raise DeclarationError(f"Wrap: hook must be callable or a Ref, not {self.hook!r}")


@dataclass(frozen=True)
class Add:
    """Add a name or a mapping entry, unless the host already has it."""

    value: object


@dataclass(frozen=True)
class AliasModule:
    """Make the target module path importable as the module ``real``, unless the path exists."""

    real: str

    def __post_init__(self) -> None:
        if not (isinstance(self.real, str) and is_dotted_name(self.real)):
            raise DeclarationError(f"AliasModule: real must be a module path, not {self.real!r}")


Change = Replace | Wrap | Add | AliasModule


def payload(change: Change) -> object:
    """What a change carries, with a ``Ref`` left unresolved."""
    if isinstance(change, Wrap):
        return change.hook
    return change.real if isinstance(change, AliasModule) else change.value


def describe(change: Change) -> str:
    """Spell a change the same way in every process: no addresses, no hash order."""
    return f"{type(change).__name__}({spell(payload(change))})"


def spell(value: object) -> str:
    if isinstance(value, Ref):
        return value.path
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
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
