"""Warnings about the inputs of a plan, each given once per process."""

from __future__ import annotations

from collections.abc import Iterable

from patchkit._declare import Host, PatchSet, Ref
from patchkit._errors import Contained
from patchkit._log import warn_once
from patchkit._plan.settings import Settings

ENTRY_POINT_GROUP = "patchkit.sets"


def warn_of_doubts(
    patch_set: PatchSet, host: Host, settings: Settings, neighbours: Iterable[PatchSet] = ()
) -> None:
    if host.release is None and any(patch.versions for patch in patch_set):
        found = "is not installed" if host.version is None else f"calls itself {host.version!r}"
        warn_once(
            f"{host.name} {found}, so its release is unknown: version ranges are ignored and the "
            f"structural checks decide. State it with PATCHKIT_HOST_VERSION={host.name}=<version>",
        )
    ids = [patch.id for known in (patch_set, *neighbours) for patch in known]
    if settings.complaints(ids):
        # The variables are shared, so the pattern may be meant for another set.
        for complaint in settings.complaints([*ids, *_installed_ids()]):
            warn_once(complaint)


def installed_sets() -> list[str]:
    """The ``module:name`` of every set that a distribution registers."""
    from importlib.metadata import entry_points

    return sorted({point.value for point in entry_points(group=ENTRY_POINT_GROUP)})


def _installed_ids() -> list[str]:
    ids = []
    # Metadata or a set that does not load is for its own engine, and the commands, to report.
    with Contained():
        for path in installed_sets():
            with Contained():
                ids += [patch.id.lower() for patch in Ref(path).resolve()]
    return ids
