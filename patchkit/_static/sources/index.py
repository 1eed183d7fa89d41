"""Lists a project's wheels in an index (PEP 503 and PEP 691) or in a folder of links."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urldefrag, urljoin, urlsplit
from urllib.request import url2pathname

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from patchkit._errors import UsageError
from patchkit._static.sources.client import Client, NotFound, without_credentials

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


class Link(NamedTuple):
    url: str
    sha256: str | None = None
    yanked: bool = False

    @property
    def filename(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])


def local_path(location: str) -> Path | None:
    if location.startswith("file:"):
        return Path(url2pathname(urlsplit(location).path))
    return None if "://" in location else Path(os.path.expanduser(location))


def links_at(page: str, client: Client) -> list[Link]:
    """The files that one page or folder offers; none where it does not exist."""
    if path := local_path(page):
        return _local_links(path.absolute())
    try:
        with client.get(page, Accept=_ACCEPT) as response:
            base, kind = response.url, response.headers.get_content_type()
            text = response.read().decode("utf-8", "replace")
    except NotFound:
        return []
    try:
        return list(_json_links(text, base) if kind.endswith("json") else _html_links(text, base))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{without_credentials(page)} is no index page: {error!r}") from error


def wheels_by_version(links: Iterable[Link], project: str) -> dict[Version, Link]:
    """One wheel of each version. Any will do for its source; this machine's is preferred."""
    wheels: dict[Version, Link] = {}
    for link in sorted(links, key=lambda x: (x.yanked, platform.machine() not in x.filename)):
        try:
            name, version, _, _ = parse_wheel_filename(link.filename)
        except (InvalidWheelFilename, InvalidVersion):
            continue
        if name == canonicalize_name(project):
            wheels.setdefault(version, link)
    return wheels


def _local_links(path: Path) -> list[Link]:
    page = path / "index.html" if path.is_dir() else path
    if page.is_file():
        return list(_html_links(page.read_text("utf-8", "replace"), page.as_uri()))
    return [Link(file.as_uri()) for file in sorted(path.glob("*.whl"))]


def _json_links(text: str, base: str) -> Iterator[Link]:
    for file in json.loads(text)["files"]:
        url = urldefrag(urljoin(base, file["url"])).url
        yield Link(url, file.get("hashes", {}).get("sha256"), bool(file.get("yanked")))


def _html_links(text: str, base: str) -> Iterator[Link]:
    anchors = _Anchors()
    anchors.feed(text)
    for anchor in anchors.found:
        url, fragment = urldefrag(urljoin(base, anchor.get("href") or ""))
        algorithm, _, digest = fragment.partition("=")
        yield Link(url, digest if algorithm == "sha256" else None, "data-yanked" in anchor)


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))
