"""The outcome of an audit: one row for each site, with one outcome for each release."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.gate.results import Verdict
from patchkit._static.plugin.sites import Site
from patchkit._static.sources import Release


class Outcome(NamedTuple):
    release: Release
    verdict: Verdict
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
    outcomes: list[Outcome]
