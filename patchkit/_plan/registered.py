"""The patch sets that installed distributions register."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from patchkit._errors import Contained, describe_error

if TYPE_CHECKING:
    from importlib.metadata import Distribution

ENTRY_POINT_GROUP = "patchkit.sets"


def installed_sets(complain: Callable[[str], None]) -> list[str]:
    """The ``module:name`` of each installed set. ``complain`` is told of unreadable metadata."""
    from importlib import metadata

    paths: set[str] = set()
    # One at a time: entry_points() gives up at the first malformed file of any distribution.
    with Contained() as search:
        for distribution in metadata.distributions():
            with Contained() as reading:
                paths.update(_registered_by(distribution))
            if reading.error is not None:
                problem = describe_error(reading.error)
                complain(f"cannot read the entry points of {_name(distribution)}: {problem}")
    if search.error is not None:
        complain(f"cannot list the installed packages: {describe_error(search.error)}")
    return sorted(paths)


def distributions_declaring(path: str) -> list[Distribution]:
    """The distributions that register the set at ``module:name``, or else install its package."""
    from importlib import metadata

    names = []
    for distribution in metadata.distributions():
        with Contained():  # `installed_sets` complains of what cannot be read
            names += [distribution.name] if path in _registered_by(distribution) else []
    package = path.partition(":")[0].partition(".")[0]
    names = names or metadata.packages_distributions().get(package, [])
    return [metadata.distribution(name) for name in dict.fromkeys(names)]


def _registered_by(distribution: Distribution) -> list[str]:
    from importlib import metadata

    if ENTRY_POINT_GROUP not in (distribution.read_text("entry_points.txt") or ""):
        return []
    # Of two copies of a distribution, the first on the path is the one that is imported.
    first = next(iter(metadata.distributions(name=_name(distribution))), distribution)
    return [point.value for point in first.entry_points.select(group=ENTRY_POINT_GROUP)]


def _name(distribution: Distribution) -> str:
    with Contained():
        if "Name" in distribution.metadata:
            return distribution.name
    return f"a package in {distribution.locate_file('')}"
