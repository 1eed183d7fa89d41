"""What the rules need to know. Wherever an answer is ``bool | None``, ``None`` means unknown."""

from __future__ import annotations

from collections.abc import Iterable
from inspect import Signature
from types import CodeType
from typing import Literal, NamedTuple, Protocol

from patchkit._declare import Target

Form = Literal["function", "classmethod", "staticmethod", "property", "class"]


class Routine(NamedTuple):
    """Something that can be called, as it sits in its slot."""

    form: Form
    signature: Signature | None
    """With ``self`` or ``cls`` still in it, for a class too."""

    is_async: bool = False
    exact: bool = True
    """False where something that cannot be read, such as a decorator, may change the signature."""

    code: CodeType | None = None


class ClassFacts(Protocol):
    """What the rules ask about a class, live or in source."""

    @property
    def name(self) -> str: ...

    def lacks_private_method(self, name: str) -> bool:
        """Whether the private method is certainly missing, although there is a ``__getattr__``.

        Other code may store any value in such an object, but hardly a private method.
        """

    def provides(self, attribute: str) -> bool | None:
        """Whether the class or its instances have the attribute."""

    def attributes(self) -> Iterable[str]:
        """The names to pick a suggestion from."""


class HostFacts(Protocol):
    """What the rules ask about the host, live or in source."""

    def exists(self, symbol: Target) -> bool | None:
        """Whether the symbol is there. An attribute of a class's instances counts."""

    def hint(self, symbol: Target) -> str:
        """Where a missing symbol lives now, or the nearest name, or nothing."""
