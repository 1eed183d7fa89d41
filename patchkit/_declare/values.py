"""The values that a change carries: naming one without importing it, and spelling any."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

from patchkit._declare.target import Target, is_dotted_name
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
    """The same text in every process: no addresses, no hash order."""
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
