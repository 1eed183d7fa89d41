"""``# patchkit: ignore[KIND]``, which sets aside the sites of that kind on its line."""

from __future__ import annotations

import io
import re
import tokenize
from typing import NamedTuple

from patchkit._static.parsing.modules import Module

_COMMENT = re.compile(r"#\s*patchkit\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")


class Ignore(NamedTuple):
    """One kind that an ``ignore`` comment names, with its line."""

    line: int
    kind: str
    """Empty where the comment names none, and so hides nothing."""


def ignores_in(module: Module) -> list[Ignore]:
    """The ``ignore`` comments of a file."""
    if not _COMMENT.search(module.text):
        return []
    tokens = tokenize.generate_tokens(io.StringIO(module.text).readline)
    return [
        Ignore(token.start[0], kind.strip().lower())
        for token in tokens
        if token.type == tokenize.COMMENT
        for match in _COMMENT.finditer(token.string)
        for kind in (match[1] or "").split(",")
    ]
