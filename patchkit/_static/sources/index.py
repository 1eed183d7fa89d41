"""Chooses wheels from indexes (PEP 503 and PEP 691) and folders of links, which unearth parses."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from unearth import Link, PackageFinder
from unearth.collector import IndexPage, parse_html_page, parse_json_response

from patchkit._errors import UsageError
from patchkit._static.sources.client import Client, ErrorStatus
from patchkit._static.sources.configuration import without_credentials
from patchkit._static.sources.release import Say

_ACCEPT = (
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.1, "
    "text/html;q=0.01"
)
# PEP 592 lets the attribute stand without a value, which unearth takes for its absence.
_BARE_YANKED = re.compile(rb"(?<=\s)data-yanked(?=[\s/>])(?!\s*=)")


def default_index() -> str:
    """The URL of the public package index."""
    return PackageFinder().sources[0]["url"].rstrip("/")


def filename(link: Link) -> str:
    """A link's file name.

    ``Link.filename`` would end it at an ``@``, as in an Azure feed's view.
    """
    return unquote(link.parsed.path.rpartition("/")[2])


def choose_wheels(
    host: str, wanted: SpecifierSet, pinned: Version | None, client: Client, say: Say
) -> dict[Version, Link]:
    """One wheel for each version of the host that matches."""
    pages = client.settings.pages(host)
    links, errors = [], []
    for page in pages:
        try:
            links += links_at(page, client, say)
        except UsageError as error:
            errors.append(str(error))
    wheels = _wheels_by_version(links, host)
    offered = [version for version, link in wheels.items() if pinned or not link.is_yanked]
    matches = [pinned] if pinned and pinned in offered else list(wanted.filter(offered))
    # With an index missing, a range would quietly cover fewer releases.
    if errors and not (pinned and matches):
        hint = "; a range needs every index to answer, and a pin only one" if matches else ""
        raise UsageError(f"cannot resolve {host}{wanted}: {'; '.join(errors)}{hint}")
    if not matches:
        newest = ", ".join(map(str, sorted(wheels)[-5:]))
        places = ", ".join(map(without_credentials, pages)) or "any index (none is configured)"
        hint = f"; the newest are {newest}" if newest else ""
        raise UsageError(f"no wheel matches {host}{wanted} in {places}{hint}")
    for trouble in errors:
        say(f"warning: {trouble}")
    for version in matches:
        # In JSON, `true` stands for no reason.
        if (reason := wheels[version].yank_reason) is not None:
            because = f": {reason!r}" if reason and isinstance(reason, str) else ""
            say(f"warning: {host} {version} was yanked from its index{because}")
    return {version: wheels[version] for version in matches}


def links_at(page: str, client: Client, say: Say) -> list[Link]:
    """The files that one page or folder offers; none where it does not exist."""
    # Not using unearth's own search: it only logs a failing index, and a range must know of that.
    shown = without_credentials(page)
    try:
        if "://" not in page and not page.startswith("file:"):
            page = Path(os.path.expanduser(page)).absolute().as_uri()
        location = Link(page)
        if location.is_file:
            return _local_links(location.file_path.absolute())
        if filename(location).endswith(".whl"):
            return [location]
        response = client.ask(page, {"Accept": _ACCEPT})
        return _parse(response.url, response.content, response.headers.get("Content-Type", ""))
    except ErrorStatus as error:
        # An index on S3, such as PyTorch's, answers 403 for a project that it does not have.
        if error.status == 403:
            say(f"warning: {error}, so it is taken to offer nothing")
        elif error.status != 404:
            raise
        return []
    except OSError as error:
        raise UsageError(f"cannot read {shown}: {error.strerror}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{shown} is no index page: {without_credentials(repr(error))}") from None


def _local_links(path: Path) -> list[Link]:
    links = []
    for file in sorted(path.iterdir()) if path.is_dir() else filter(Path.is_file, [path]):
        if file.suffix == ".whl":
            links.append(Link.from_path(file))
        elif file == path or file.suffix in (".html", ".htm"):
            links += _parse(file.as_uri(), file.read_bytes(), "text/html")
    # What a page says of a wheel beside it, such as that it is yanked, holds for the file too.
    listed = {filename(link) for link in links if link.comes_from}
    return [link for link in links if link.comes_from or filename(link) not in listed]


def _parse(url: str, content: bytes, kind: str) -> list[Link]:
    if "json" in kind.lower():
        return list(parse_json_response(IndexPage(Link(url), content, None, kind)))
    content = _BARE_YANKED.sub(b'data-yanked=""', content.decode("utf-8", "replace").encode())
    return list(parse_html_page(IndexPage(Link(url), content, None, kind)))


def _wheels_by_version(links: Iterable[Link], project: str) -> dict[Version, Link]:
    """One wheel of each version. Any will do for its source; this machine's is preferred."""
    wheels: dict[Version, Link] = {}
    for link in sorted(links, key=lambda x: (x.is_yanked, platform.machine() not in filename(x))):
        try:
            name, version, _, _ = parse_wheel_filename(filename(link))
        except (InvalidWheelFilename, InvalidVersion):
            continue
        if name == canonicalize_name(project):
            wheels.setdefault(version, link)
    return wheels
