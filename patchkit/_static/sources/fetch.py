"""Resolves a requirement to releases, and keeps their source in the cache."""

from __future__ import annotations

import hashlib
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from patchkit._errors import UsageError
from patchkit._static.files.storage import cache_folder, written_atomically
from patchkit._static.sources.archives import Archive, open_archive
from patchkit._static.sources.configuration import (
    DEFAULT_INDEX,
    IndexSettings,
    read_settings,
    without_credentials,
)
from patchkit._static.sources.release import Release, Say


def index_releases(host: str, wanted: SpecifierSet, say: Say) -> list[Release]:
    """Every release that matches. A pinned one that is cached needs no network."""
    settings, pinned = read_settings(), _pinned(wanted)
    folder = _folder(host, settings.with_default(_noted_default()))
    if pinned is not None and _is_cached(folder, pinned):
        return [_release(host, pinned, folder)]

    # unearth is slow to import, and changes a class of httpx2, which a host may use.
    from patchkit._static.sources.client import Client
    from patchkit._static.sources.download import wheel_archive
    from patchkit._static.sources.index import choose_wheels, default_index

    if DEFAULT_INDEX in settings.indexes:
        settings = settings.with_default(_note_default(default_index()))
        folder = _folder(host, settings)
        if pinned is not None and _is_cached(folder, pinned):
            return [_release(host, pinned, folder)]
    with Client(settings) as client:
        chosen = choose_wheels(host, wanted, pinned, client, say)
        for count, (version, link) in enumerate(sorted(chosen.items()), start=1):
            if not _is_cached(folder, version):
                say(f"fetching {host} {version} ({count} of {len(chosen)})")
                _store(wheel_archive(link, client, say), _file(folder, version))
    return [_release(host, version, folder) for version in sorted(chosen)]


def _noted_default() -> str:
    """The public index's address as last cached, so that unearth need not be imported for it."""
    with suppress(OSError, ValueError):
        return (cache_folder() / "default-index").read_text("utf-8")
    return DEFAULT_INDEX


def _note_default(index: str) -> str:
    with suppress(OSError), written_atomically(cache_folder() / "default-index") as file:
        file.write(index.encode())
    return index


def _pinned(wanted: SpecifierSet) -> Version | None:
    if len(wanted) == 1 and (only := next(iter(wanted))).operator in ("==", "==="):
        with suppress(InvalidVersion):
            return Version(only.version)
    return None


def _store(source: AbstractContextManager[Archive], file: Path) -> None:
    try:
        with source as archive, written_atomically(file) as out:
            archive.write_source(out)
    except OSError as error:
        raise UsageError(
            f"cannot store {file.name} in {file.parent}: {error.strerror}; "
            "PATCHKIT_CACHE_DIR chooses another place"
        ) from error


def _folder(host: str, settings: IndexSettings) -> Path:
    # Two indexes may serve different builds under one version.
    places = " ".join(map(without_credentials, settings.indexes + settings.find_links))
    digest = hashlib.sha256(places.encode()).hexdigest()[:12]
    return cache_folder() / "releases" / digest / canonicalize_name(host)


def _file(folder: Path, version: Version) -> Path:
    return folder / f"{version}.zip"


def _is_cached(folder: Path, version: Version) -> bool:
    """Whether a usable copy is there. One that was damaged on the disk is fetched again."""
    with suppress(UsageError), open_archive(_file(folder, version), "the cached copy") as archive:
        archive.verify()
        return True
    return False


def _release(host: str, version: Version, folder: Path) -> Release:
    file = _file(folder, version)
    opener = partial(open_archive, file, f"the cached {file}")
    return Release(host, str(version), f"{host}=={version}", opener, from_index=True)
