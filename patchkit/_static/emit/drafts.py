"""A declaration on its way to being written."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.audit.rows import NamedRow
from patchkit._static.emit.layout import FileLayout


class DraftValue(NamedTuple):
    symbol: Target | None = None
    literal: str = ""
    form: str = ""
    """The ``staticmethod``, ``classmethod`` or ``property`` that the plugin puts around it."""


class DraftEdit(NamedTuple):
    old: str
    new: str
    names: tuple[tuple[str, str], ...] = ()
    """Each global of the plugin that ``new`` reads, with the path of its ``Ref``."""


@dataclass(eq=False)
class Draft:
    row: NamedRow
    file: FileLayout
    versions: int = 0
    order: tuple[int, ...] = ()
    kind: str = "Replace"
    value: DraftValue = field(default_factory=DraftValue)
    edits: list[DraftEdit] = field(default_factory=list)
    in_worker: bool = False
    off: str = ""
    """Why it is switched off."""

    is_temporary: bool = False
    has_rival: bool = False
    """It is on, and a patch that is switched off has the same target."""

    waive: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    comment: str = ""
    """What is written in place of a declaration."""

    @property
    def place(self) -> str:
        return self.file.place(self.row.site)
