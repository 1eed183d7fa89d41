"""Resolves a requirement to releases, and keeps their source in the cache."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from patchkit._errors import UsageError
from patchkit._static.files.storage import cache_folder, written_atomically
from patchkit._static.sources.archives import open_archive
from patchkit._static.sources.client import Client, without_credentials
from patchkit._static.sources.configuration import IndexSettings, read_settings
from patchkit._static.sources.download import remote_archive
from patchkit._static.sources.index import Link, links_at, local_path, wheels_by_version
from patchkit._static.sources.release import Release, Say


def index_releases(host: str, wanted: SpecifierSet, say: Say) -> list[Release]:
    """Every release that matches. A pinned one that is cached needs no network."""
    settings = read_settings()
    folder = _folder(host, settings)
    pinned = _pinned(wanted)
    if pinned is not None and _is_cached(folder, pinned):
        return [_release(host, pinned, folder)]
    client = Client(settings.certificate)
    releases = []
    chosen = _choose(host, wanted, settings, client)
    for count, (version, link) in enumerate(sorted(chosen.items()), start=1):
        if not _is_cached(folder, version):
            say(f"fetching {host} {version} ({count} of {len(chosen)})")
            _store(link, _file(folder, version), client, say)
        releases.append(_release(host, version, folder))
    return releases


def _choose(
    host: str, wanted: SpecifierSet, settings: IndexSettings, client: Client
) -> dict[Version, Link]:
    pages = [f"{index}/{canonicalize_name(host)}/" for index in settings.indexes]
    pages += settings.find_links
    links, errors = [], []
    for page in pages:
        try:
            links += links_at(page, client)
        except UsageError as error:
            errors.append(str(error))
    wheels, pinned = wheels_by_version(links, host), _pinned(wanted)
    offered = [version for version, link in wheels.items() if pinned or not link.yanked]
    matches = [pinned] if pinned in offered else list(wanted.filter(offered))
    # With an index missing, a range would quietly cover fewer releases.
    if errors and not (pinned and matches):
        raise UsageError(f"cannot resolve {host}{wanted}: {'; '.join(errors)}")
    if not matches:
        newest = ", ".join(map(str, sorted(wheels)[-5:]))
        places = ", ".join(map(without_credentials, pages)) or "any index (none is configured)"
        hint = f"; the newest are {newest}" if newest else ""
        raise UsageError(f"no wheel matches {host}{wanted} in {places}{hint}")
    return {version: wheels[version] for version in matches if version}


def _pinned(wanted: SpecifierSet) -> Version | None:
    if len(wanted) == 1 and (only := next(iter(wanted))).operator in ("==", "==="):
        with suppress(InvalidVersion):
            return Version(only.version)
    return None


def _store(link: Link, file: Path, client: Client, say: Say) -> None:
    path = local_path(link.url)
    source = open_archive(path, str(path)) if path else remote_archive(link, client, say)
    try:
        with source as archive, written_atomically(file) as out:
            archive.write_source(out)
    except OSError as error:
        raise UsageError(
            f"cannot store {link.filename} in {file.parent}: {error.strerror}; "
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
    with suppress(UsageError), open_archive(_file(folder, version), "the cached copy"):
        return True
    return False


def _release(host: str, version: Version, folder: Path) -> Release:
    file = _file(folder, version)
    opener = partial(open_archive, file, f"the cached {file}")
    return Release(host, str(version), f"{host}=={version}", opener, from_index=True)
