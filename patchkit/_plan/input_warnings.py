"""Warnings about the inputs of a plan, each given once per process."""

from __future__ import annotations

import os
from collections.abc import Iterable

from patchkit._declare import Host, PatchSet, Ref
from patchkit._env import warn_of_misspelt_variables
from patchkit._errors import Contained
from patchkit._log import warn_once
from patchkit._plan.registered import installed_sets
from patchkit._plan.settings import Settings, canonical, stated_versions
from patchkit._suggest import did_you_mean


def warn_of_doubts(
    patch_set: PatchSet, host: Host, settings: Settings, neighbours: Iterable[PatchSet] = ()
) -> None:
    """Warn of an unknown host version, and of variables that name no patch or host."""
    if host.release is None and any(patch.versions for patch in patch_set):
        found = "is not installed" if host.version is None else f"calls itself {host.version!r}"
        warn_once(
            f"{host.name} {found}, so its release is unknown: version ranges are ignored and the "
            f"structural checks decide. State it with PATCHKIT_HOST_VERSION={host.name}=<version>",
        )
    warn_of_misspelt_variables()
    known = [patch_set, *neighbours]
    if _complaints(known, settings):
        # The variables are shared, so an entry may be meant for another set.
        for complaint in _complaints([*known, *_other_sets()], settings):
            warn_once(complaint)


def _complaints(known: list[PatchSet], settings: Settings) -> list[str]:
    hosts = {canonical(patch_set.host) for patch_set in known}
    return [
        *settings.complaints([patch.id for patch_set in known for patch in patch_set]),
        *(
            f"PATCHKIT_HOST_VERSION: {name!r} is the host of no set{did_you_mean(name, hosts)}"
            for name in stated_versions(os.environ, example=known[0].host)
            if name and name not in hosts
        ),
    ]


def _other_sets() -> list[PatchSet]:
    found = []
    # Metadata or a set that does not load is for its own engine, and the commands, to report.
    for path in installed_sets(complain=lambda problem: None):
        with Contained():
            found.append(Ref(path).resolve())
    return [patch_set for patch_set in found if isinstance(patch_set, PatchSet)]
