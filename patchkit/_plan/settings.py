"""What the environment asks of the plan."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from patchkit._declare import Host, PatchSet, release_of
from patchkit._env import env_entries, env_flag, env_list, env_text
from patchkit._errors import Contained
from patchkit._log import warn_once
from patchkit._suggest import did_you_mean

# "toy=1.2", with "==", ":", "@" or only a space for the "="; or "1.2" alone.
_STATED = re.compile(
    r"(?:(?P<host>(?!v?\d+\b)\w[\w.-]*)(?: ?(?:=+|[:@]) ?| ))?(?P<version>v?\d[\w.!+-]*)(?: |$)"
)


@dataclass(frozen=True)
class Selection:
    """The ids and globs that one variable lists."""

    variable: str
    patterns: tuple[str, ...] = ()

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.patterns)

    @cached_property
    def _globs(self) -> tuple[str, ...]:
        return tuple(p for p in self.patterns if p == "all" or not set(p).isdisjoint("*?["))

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, id: str) -> str | None:
        """The pattern that selects a patch, if any does."""
        id = id.lower()
        if id in self._names:
            return id
        return next((glob for glob in self._globs if _matches(id, glob)), None)

    def unmatched(self, ids: Iterable[str]) -> list[str]:
        known = {id.lower() for id in ids}
        return [
            pattern
            for pattern in self.patterns
            if pattern not in known and not any(_matches(id, pattern) for id in known)
        ]


def _matches(id: str, pattern: str) -> bool:
    return pattern == "all" or fnmatchcase(id, pattern)


@dataclass(frozen=True)
class Settings:
    """The ``PATCHKIT_*`` variables that affect a plan."""

    disable: Selection
    only: Selection
    force: Selection
    allow_drift: Selection
    strict: bool

    @classmethod
    def read(cls, environ: Mapping[str, str] = os.environ) -> Settings:
        variables = (f"PATCHKIT_{name}" for name in ("DISABLE", "ONLY", "FORCE", "ALLOW_DRIFT"))
        disable, only, force, drift = (Selection(v, env_list(v, environ)) for v in variables)
        return cls(disable, only, force, drift, env_flag("PATCHKIT_STRICT", False, environ))

    def complaints(self, ids: Collection[str]) -> list[str]:
        """One sentence for each pattern that matches none of the ids."""
        return [
            f"{selection.variable}: {pattern!r} matches no patch{did_you_mean(pattern, ids)}"
            for selection in (self.disable, self.only, self.force, self.allow_drift)
            if selection
            for pattern in selection.unmatched(ids)
        ]


def find_host(
    patch_set: PatchSet, version: str | None = None, environ: Mapping[str, str] = os.environ
) -> Host:
    """The set's host, at the version given, else stated by the environment, else installed."""
    version = (
        version
        or _stated_version(patch_set.host, environ)
        or (patch_set.version_variable and env_text(patch_set.version_variable, environ))
        or _installed_version(patch_set.host)
    )
    return Host(patch_set.host, version)


def _stated_version(host: str, environ: Mapping[str, str]) -> str | None:
    stated = stated_versions(environ, example=host)
    return stated.get(canonical(host)) or stated.get("")


def stated_versions(environ: Mapping[str, str], example: str) -> dict[str, str]:
    """``PATCHKIT_HOST_VERSION`` by host. A version on its own is for any host, and under ""."""
    stated: dict[str, str] = {}
    for entry in (" ".join(words) for words in env_entries("PATCHKIT_HOST_VERSION", environ)):
        items = list(_STATED.finditer(entry))
        # Ignore the whole entry: a part that is not understood may name the next version's host.
        if _STATED.sub("", entry) or not all(release_of(item["version"]) for item in items):
            problem = f"is not of the form {example}=1.2.3"
            warn_once(f"PATCHKIT_HOST_VERSION: {entry!r} {problem}; it is ignored")
            continue
        for item in items:
            first = stated.setdefault(canonical(item["host"] or ""), item["version"])
            if first != item["version"]:
                warn_once(
                    f"PATCHKIT_HOST_VERSION: {item[0].strip()!r} is ignored; {first} is first"
                )
    return stated


def canonical(distribution: str) -> str:
    """A distribution's name, normalized as PEP 503 does."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _installed_version(host: str) -> str | None:
    from importlib import metadata

    # Not installed, or with metadata that cannot be read: either way the release is unknown.
    with Contained():
        return metadata.version(host)
    return None
