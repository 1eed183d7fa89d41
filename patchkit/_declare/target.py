"""The address of a thing to patch."""

from __future__ import annotations

import ast
import json
from dataclasses import dataclass

from patchkit._errors import DeclarationError

_FORMS = """'module', 'module:Qual.name' or 'module:mapping["key"]'"""


def is_dotted_name(text: str) -> bool:
    """Whether the text is identifiers joined by dots."""
    return all(part.isidentifier() for part in text.split("."))


@dataclass(frozen=True)
class Target:
    """A parsed target: a module, the attributes to follow from it, and perhaps a mapping key."""

    module: str
    path: tuple[str, ...] = ()
    key: str | int | None = None

    @classmethod
    def parse(cls, text: str) -> Target:
        module, colon, rest = text.partition(":")
        qualname, bracket, subscript = rest.partition("[")
        if not is_dotted_name(module) or (colon and not is_dotted_name(qualname)):
            raise DeclarationError(f"{text!r} is not of the form {_FORMS}")
        if not colon:
            return cls(module)
        key = _parse_key(subscript, text) if bracket else None
        return cls(module, tuple(qualname.split(".")), key)

    @property
    def is_module(self) -> bool:
        return not self.path

    @property
    def is_entry(self) -> bool:
        return self.key is not None

    @property
    def qualname(self) -> str:
        return ".".join(self.path)

    @property
    def owner_path(self) -> tuple[str, ...]:
        """The attributes that lead from the module to whatever holds the slot."""
        return self.path if self.is_entry else self.path[:-1]

    @property
    def name(self) -> str:
        """The last component: the key, the attribute, or the end of the module's path."""
        if self.is_entry:
            return str(self.key)
        return self.path[-1] if self.path else self.module.rpartition(".")[2]

    def __str__(self) -> str:
        if self.is_module:
            return self.module
        subscript = f"[{json.dumps(self.key, ensure_ascii=False)}]" if self.is_entry else ""
        return f"{self.module}:{self.qualname}{subscript}"


def _parse_key(subscript: str, text: str) -> str | int:
    try:
        key = ast.literal_eval(subscript[:-1]) if subscript.endswith("]") else None
    except (SyntaxError, TypeError, ValueError):
        key = None
    if not isinstance(key, str | int) or isinstance(key, bool):
        raise DeclarationError(f'{text!r} must end in one quoted or integer key, as in ["key"]')
    return key
