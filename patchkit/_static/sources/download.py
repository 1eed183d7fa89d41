"""Downloads the source in a wheel, and leaves out its compiled parts where the server allows."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http.client import HTTPResponse
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipInfo

from patchkit._errors import UsageError
from patchkit._static.sources.archives import MEGABYTE, Archive, open_archive
from patchkit._static.sources.client import Client
from patchkit._static.sources.index import Link
from patchkit._static.sources.release import Say

LARGEST_WHEEL = 4096 * MEGABYTE

# Reading through a gap this small is quicker than another request.
_GAP = MEGABYTE // 2
# Enough for a zip's closing records, and for the part of a member's header that is not listed.
_TAIL, _HEADER = 2**16, 2**10
_PROGRESS_STEP = 32 * MEGABYTE


@contextmanager
def remote_archive(link: Link, client: Client, say: Say) -> Iterator[Archive]:
    with TemporaryFile() as file:
        with client.get(link.url, Range="bytes=0-0") as response:
            size = _size(response, link)
            is_partial = response.status == 206
            if not is_partial:
                say(f"  the server sends whole files only ({_megabytes(size or 0)})")
                _download_whole(response, size, file, link, say)
        if not is_partial:
            with open_archive(file, link.filename) as archive:
                yield archive
            return
        remote = _RemoteFile(link, client, size or 0, file)
        remote.fetch(remote.size - _TAIL, remote.size)
        with open_archive(remote, link.filename) as archive:  # type: ignore[arg-type]
            spans = _spans(archive.wanted.values())
            needed = min(sum(end - start for start, end in spans), remote.size)
            say(f"  reading {_megabytes(needed)} of {_megabytes(remote.size)}")
            for start, end in spans:
                remote.fetch(start, end)
            yield archive


def _size(response: HTTPResponse, link: Link) -> int | None:
    header = "Content-Range" if response.status == 206 else "Content-Length"
    stated = re.search(r"\d+$", response.headers.get(header, ""))
    if stated:
        _limit(int(stated[0]), link)
    return int(stated[0]) if stated else None


def _limit(size: int, link: Link) -> None:
    if size > LARGEST_WHEEL:
        raise UsageError(f"{link.filename} is too large: over {_megabytes(LARGEST_WHEEL)}")


def _download_whole(
    response: HTTPResponse, size: int | None, file: IO[bytes], link: Link, say: Say
) -> None:
    digest = hashlib.sha256()
    while chunk := response.read(MEGABYTE):
        digest.update(chunk)
        file.write(chunk)
        _limit(file.tell(), link)
        if file.tell() % _PROGRESS_STEP < len(chunk) < file.tell():
            say(f"  {_megabytes(file.tell())}")
    if size is not None and file.tell() < size:
        raise UsageError(f"the download of {link.filename} was cut short")
    if link.sha256 and digest.hexdigest() != link.sha256.lower():
        raise UsageError(f"{link.filename} is corrupt: its SHA-256 is not what the index states")


def _spans(members: Iterable[ZipInfo]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for member in sorted(members, key=lambda member: member.header_offset):
        start = member.header_offset
        end = start + _HEADER + len(member.filename) + member.compress_size
        if spans and start - spans[-1][1] <= _GAP:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _megabytes(size: int) -> str:
    return f"{size / MEGABYTE:.1f} MB"


class _RemoteFile(io.RawIOBase):
    """A file on a server, mirrored in a sparse local one as its parts are asked for."""

    def __init__(self, link: Link, client: Client, size: int, mirror: IO[bytes]) -> None:
        self.size = size
        self._link, self._client, self._mirror = link, client, mirror
        self._present: list[tuple[int, int]] = []
        mirror.truncate(size)

    def fetch(self, start: int, end: int) -> None:
        start, end = max(start, 0), min(end, self.size)
        if start >= end or any(a <= start and end <= b for a, b in self._present):
            return
        position = self._mirror.tell()
        self._mirror.seek(start)
        with self._client.get(self._link.url, Range=f"bytes={start}-{end - 1}") as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise UsageError(f"the server sent the wrong part of {self._link.filename}")
            while (left := end - self._mirror.tell()) > 0:
                if not self._mirror.write(response.read(min(left, MEGABYTE))):
                    raise UsageError(f"the download of {self._link.filename} was cut short")
        self._present.append((start, end))
        self._mirror.seek(position)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._mirror.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        position = self._mirror.tell()
        self.fetch(position, position + len(buffer))
        data = self._mirror.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
