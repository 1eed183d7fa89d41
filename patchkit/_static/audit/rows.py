"""The outcome of an audit: one row for each site, with one outcome for each release."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.sites import Site
from patchkit._static.sources import Release


class Judgement(NamedTuple):
    release: Release
    verdict: GateVerdict
    message: str = ""
    present: bool | None = None
    """Whether the release has the target."""

    adds: bool = False
    """The target is not there, but what would hold it is."""


@dataclass(eq=False)
class Row:
    site: Site
    file: str
    target: Target
    outcomes: list[Judgement]
