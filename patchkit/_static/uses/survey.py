"""Looks at a plugin's uses under one release after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from patchkit._static.parsing.syntax import walking
from patchkit._static.plugin.reach import Exposure, Reach
from patchkit._static.plugin.sites import Unit, Use
from patchkit._static.uses.attributes import look_at_attribute
from patchkit._static.uses.calls import look_at_call, look_at_unpacking
from patchkit._static.uses.guards import UseGuards
from patchkit._static.uses.overrides import look_at_override
from patchkit._static.uses.scene import Scene
from patchkit._static.uses.sightings import Conclusion, Sighting, conclude
from patchkit._static.uses.subclasses import look_at_base, look_at_class

_RULES = {
    "attribute": look_at_attribute,
    "call": look_at_call,
    "unpack": look_at_unpacking,
    "class": look_at_class,
    "base": look_at_base,
}


class Exposed(NamedTuple):
    conclusion: Conclusion | None
    exposure: Exposure


class Survey:
    def __init__(self, releases: int, with_bodies: bool = False) -> None:
        self._releases, self._with_bodies = releases, with_bodies
        self._seen: dict[Use, dict[int, tuple[Sighting, Exposure]]] = {}

    def look(
        self, column: int, scene: Scene, reach: Reach, at: Callable[[Unit], Exposure | None]
    ) -> None:
        """``at`` tells whether a unit runs under the release; ``None`` is for one of no concern."""
        guards, at = UseGuards(scene, reach), cache(at)
        for scan in scene.scans:
            with walking(scan.module.path):
                for use in scan.uses:
                    if (reached := at(use.unit)) is None:
                        continue
                    if use.how == "method":
                        sighting = look_at_override(scene, use, self._with_bodies)
                    else:
                        sighting = _RULES[use.how](scene, use)
                    if sighting:
                        exposure = min(reached, guards.exposure(use, bool(sighting.problems)))
                        self._seen.setdefault(use, {})[column] = sighting, exposure

    def results(self) -> Iterator[tuple[Use, list[Exposed]]]:
        """The uses that reach the host in any release, each with a result for every release."""
        for use, seen in self._seen.items():
            columns = [seen.get(n, (None, Exposure.NEVER_RUNS)) for n in range(self._releases)]
            conclusions = list(conclude([sighting for sighting, _ in columns]))
            if any(conclusions):
                yield use, [Exposed(c, e) for c, (_, e) in zip(conclusions, columns, strict=True)]
