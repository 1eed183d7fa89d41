"""What a check can find."""

from __future__ import annotations

from typing import NamedTuple

from patchkit._declare.patch import StringEnum


class Kind(StringEnum):
    MISSING_TARGET = "missing-target"
    SIGNATURE = "signature"
    MISSING_ATTRIBUTE = "missing-attribute"
    MISSING_IMPORT = "missing-import"
    BODY_CHANGED = "body-changed"
    OBSOLETE = "obsolete"


class Finding(NamedTuple):
    kind: Kind
    message: str
    certain: bool = True
    """False for a doubt: the facts prove neither that the patch fits nor that it does not."""

    diff: str = ""
