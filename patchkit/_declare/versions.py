"""Host versions, compared by release number alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# What setuptools-scm calls a checkout in which it found no tag.
_TAGLESS_RELEASES = {(0, 1), (0, 0, 1)}


@cache
def release_of(text: str | None) -> Version | None:
    """The release that a version belongs to, or ``None`` where it does not tell.

    PEP 440 puts ``1.2rc1`` in neither ``<1.2`` nor ``>=1.2``, which would leave a gap between two
    patches that split the releases between them. Its release, ``1.2``, is in exactly one.
    """
    try:
        version = Version(text or "")
    except InvalidVersion:
        return None
    if not any(version.release) or (version.is_devrelease and version.release in _TAGLESS_RELEASES):
        return None
    return Version(".".join(map(str, version.release)))


@cache
def in_range(versions: str, version: str | None) -> bool | None:
    """Whether a version lies in a PEP 440 range; ``None`` if that hangs on an unknown version."""
    if not versions:
        return True
    release = release_of(version)
    return None if release is None else SpecifierSet(versions).contains(release)


@dataclass(frozen=True)
class Host:
    """The distribution being patched. ``version`` is ``None`` where it is not installed."""

    name: str
    version: str | None

    @property
    def release(self) -> Version | None:
        return release_of(self.version)

    @property
    def package(self) -> str:
        """The top-level package, by the usual convention."""
        return self.name.replace("-", "_").lower()

    def __str__(self) -> str:
        return f"{self.name} {self.version or '(not installed)'}"
