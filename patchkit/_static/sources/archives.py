"""Reads source straight from a wheel. Nothing is ever unpacked onto the disk."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from email.parser import BytesHeaderParser
from pathlib import Path, PureWindowsPath
from typing import IO
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from packaging.utils import canonicalize_name

from patchkit._declare import Host
from patchkit._errors import UsageError
from patchkit._static.files.trees import COMPILED_SUFFIXES, Tree
from patchkit._static.sources.release import Release

MEGABYTE = 2**20
LARGEST_FILE = 32 * MEGABYTE
LARGEST_SOURCE = 512 * MEGABYTE

# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error)


class Archive(Tree):
    """The Python source in a wheel."""

    def __init__(self, zip_file: ZipFile, name: str) -> None:
        self._zip, self._name = zip_file, name
        self.wanted = {m.filename: m for m in zip_file.infolist() if _is_wanted(m.filename)}
        """The members that are worth reading: Python source, and the metadata."""

        self._folders: dict[str, set[str]] = defaultdict(set)
        for member in zip_file.infolist():
            self._admit(member)
        if sum(member.file_size for member in self.wanted.values()) > LARGEST_SOURCE:
            raise UsageError(f"{name} is too large: over {LARGEST_SOURCE // MEGABYTE} MB of source")

    def _admit(self, member: ZipInfo) -> None:
        path = member.filename
        as_on_windows = PureWindowsPath(path)
        if as_on_windows.anchor or ".." in as_on_windows.parts:
            raise UsageError(f"{self._name} holds a path that escapes the archive: {path!r}")
        if path in self.wanted and member.file_size > LARGEST_FILE:
            size = member.file_size // MEGABYTE
            raise UsageError(f"{self._name} is too large: {path} would unpack to {size} MB")
        while path := path.rstrip("/"):
            path, _, leaf = path.rpartition("/")
            self._folders[path].add(leaf)

    def read(self, path: str) -> bytes | None:
        return self._read(self.wanted[path]) if path in self.wanted else None

    def _read(self, entry: ZipInfo) -> bytes:
        try:
            with self._zip.open(entry) as member:
                # With a size, zipfile inflates no more than that even if the header lies.
                return member.read(LARGEST_FILE + 1)
        except _DAMAGE as error:
            raise UsageError(f"{self._name} is corrupt at {entry.filename}: {error}") from error

    def verify(self) -> None:
        """Raise ``UsageError`` unless every member matches its checksum."""
        for member in self._zip.infolist():
            self._read(member)

    def entries(self, folder: str) -> list[str]:
        return list(self._folders.get(folder, ()))

    def holds(self, package: str) -> bool:
        return package in self._folders or f"{package}.py" in self.wanted

    def identity(self) -> tuple[str | None, str | None]:
        """The distribution's name and version, as its metadata gives them."""
        paths = (path for path in self.wanted if not path.endswith(".py"))
        fields = BytesHeaderParser().parsebytes(self.read(next(paths, "")) or b"")
        return fields.get("Name"), fields.get("Version")

    def write_source(self, file: IO[bytes]) -> None:
        """Write an archive of the source alone, with an empty file for each compiled module."""
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as out:
            for path in dict.fromkeys(self._zip.namelist()):
                if path in self.wanted or path.endswith(COMPILED_SUFFIXES):
                    out.writestr(path, self.read(path) or b"")


def _is_wanted(path: str) -> bool:
    return path.endswith(".py") or (path.endswith(".dist-info/METADATA") and path.count("/") == 1)


@contextmanager
def open_archive(file: Path | IO[bytes], name: str) -> Iterator[Archive]:
    """Open a wheel. ``name`` is what errors call it."""
    try:
        zip_file = ZipFile(file)
    except _DAMAGE as error:
        raise UsageError(f"{name} is not a wheel, or is corrupt: {error}") from error
    with zip_file:
        yield Archive(zip_file, name)


def wheel_release(path: Path, host: str, version: str | None) -> Release:
    """The release in a wheel file."""
    with open_archive(path, str(path)) as archive:
        name, stated = archive.identity()
        is_host = canonicalize_name(name or "") == canonicalize_name(host)
        if not (is_host or archive.holds(Host(host, None).package)):
            raise UsageError(f"{path} holds {name or 'no package'}, and the host is {host}")
    return Release(host, version or stated, str(path), lambda: open_archive(path, str(path)))
