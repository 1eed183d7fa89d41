"""The kinds of finding. A declaration names them to waive them."""

from __future__ import annotations

from enum import Enum


class StringEnum(str, Enum):
    """``enum.StrEnum``, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)


class Kind(StringEnum):
    """The kinds of finding."""

    MISSING_TARGET = "missing-target"
    MISSING_SITE = "missing-site"
    SIGNATURE = "signature"
    MISSING_ATTRIBUTE = "missing-attribute"
    MISSING_IMPORT = "missing-import"
    OVERRIDE = "override"
    ABSTRACT = "abstract"
    CALL = "call"
    ATTRIBUTE = "attribute"
    UNPACK = "unpack"
    REFUSED = "refused"
    BODY_CHANGED = "body-changed"
    OBSOLETE = "obsolete"
