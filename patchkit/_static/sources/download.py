"""Downloads the source in a wheel, and leaves out its compiled parts where the server allows."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipInfo

from requests import Response
from unearth import Link
from urllib3.exceptions import HTTPError

from patchkit._errors import UsageError
from patchkit._static.sources.archives import MEGABYTE, Archive, open_archive
from patchkit._static.sources.client import Client, ErrorStatus
from patchkit._static.sources.index import filename
from patchkit._static.sources.release import Say

LARGEST_WHEEL = 4096 * MEGABYTE

# Reading through a gap this small is quicker than another request.
_GAP = MEGABYTE // 2
# Enough for a zip's closing records, and for the part of a member's header that is not listed.
_TAIL, _HEADER = 2**16, 2**10
_CHUNK, _PROGRESS_STEP = 2**16, 32 * MEGABYTE
_DIGESTS = ("sha256", "sha512", "sha384", "sha224", "sha1", "md5")


@contextmanager
def wheel_archive(link: Link, client: Client, say: Say) -> Iterator[Archive]:
    """Open the wheel behind a link, fetching no more than its source."""
    if link.is_file:
        with open_archive(link.file_path, str(link.file_path)) as archive:
            yield archive
        return
    with TemporaryFile() as mirror:
        remote = _RemoteFile(link, client, mirror, say)
        with open_archive(remote, remote.name) as archive:  # type: ignore[arg-type]
            spans = _spans(archive.wanted.values())
            if not remote.is_whole:
                needed = min(sum(end - start for start, end in spans), remote.size)
                say(f"  reading {_megabytes(needed)} of {_megabytes(remote.size)}")
            for start, end in spans:
                remote.fetch(start, end)
            yield archive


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
    """A file on a server, mirrored in a sparse local one as its parts are asked for.

    A server may stop answering by range at any time, as when several mirrors share an address.
    The whole file is then downloaded.
    """

    def __init__(self, link: Link, client: Client, mirror: IO[bytes], say: Say) -> None:
        self.name, self.size, self.is_whole = filename(link), 0, False
        self._link, self._client, self._mirror, self._say = link, client, mirror, say
        self._present: list[tuple[int, int]] = []
        self._download(0, 1)
        self.fetch(self.size - _TAIL, self.size)

    def fetch(self, start: int, end: int) -> None:
        start, end = max(start, 0), min(end, self.size)
        if start < end and not any(a <= start and end <= b for a, b in self._present):
            self._download(start, end)

    def _download(self, start: int, end: int) -> None:
        position, reached = self._mirror.tell(), start
        for _ in range(1 + self._client.settings.resume_retries):
            response, size = self._ask(reached, end)
            with response:
                if size is None:
                    self.is_whole = self._read_whole(response)
                else:
                    self.size = self._mirror.truncate(self._within_limit(size))
                    reached = self._read_part(response, reached, end)
            if self.is_whole or reached >= end:
                break
        else:
            raise UsageError(f"the download of {self.name} was cut short")
        self._present.append((0, self.size) if self.is_whole else (start, end))
        self._mirror.seek(position)

    def _ask(self, start: int, end: int) -> tuple[Response, int | None]:
        """Request a byte range. Returns it and the file's size, or the whole file and None."""
        url, plain = self._link.url_without_fragment, {"Accept-Encoding": "identity"}
        with suppress(ErrorStatus):
            headers = {**plain, "Range": f"bytes={start}-{end - 1}"}
            response = self._client.ask(url, headers, stream=True)
            if response.status_code != 206:
                return response, None
            part = response.headers.get("Content-Range", "")
            if stated := re.fullmatch(rf"bytes {start}-{end - 1}/(\d+)", part):
                return response, int(stated[1])
            response.close()
        return self._client.ask(url, plain, stream=True), None

    def _read_part(self, response: Response, start: int, end: int) -> int:
        self._mirror.seek(start)
        with suppress(HTTPError):  # the connection was lost
            for chunk in response.raw.stream(_CHUNK, decode_content=False):
                if len(chunk) > end - start:
                    raise UsageError(f"the server sent the wrong part of {self.name}")
                start += self._mirror.write(chunk)
        return start

    def _read_whole(self, response: Response) -> bool:
        """Download the whole file, and return whether all of it came."""
        length = response.headers.get("Content-Length", "")
        size = self._within_limit(int(length) if length.isdecimal() else 0)
        self._say(f"  the server sends whole files only ({_megabytes(size)})")
        stated = self._link.hash_option or {}
        algorithm = next((name for name in _DIGESTS if name in stated), "sha256")
        digest, received = hashlib.new(algorithm, usedforsecurity=False), 0
        self._mirror.seek(0)
        try:
            for chunk in response.raw.stream(_CHUNK, decode_content=False):
                digest.update(chunk)
                received = self._within_limit(received + self._mirror.write(chunk))
                if received % _PROGRESS_STEP < len(chunk) < received:
                    self._say(f"  {_megabytes(received)}")
        except HTTPError:  # the connection was lost
            return False
        if algorithm in stated and digest.hexdigest() != stated[algorithm][0].lower():
            raise UsageError(
                f"{self.name} is corrupt: its {algorithm} digest is not what the index states"
            )
        self.size = self._mirror.truncate(received)
        return True

    def _within_limit(self, size: int) -> int:
        if size > LARGEST_WHEEL:
            raise UsageError(f"{self.name} is too large: over {_megabytes(LARGEST_WHEEL)}")
        return size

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
