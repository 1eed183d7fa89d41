"""Finds the package indexes that the user has configured for pip or for uv."""

from __future__ import annotations

import configparser
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from patchkit._env import env_flag
from patchkit._errors import UsageError
from patchkit._static.files.pyproject import read_toml

DEFAULT_INDEX = ""
"""Stands for the public index among ``indexes``, until `IndexSettings.with_default` names it."""

# The second branch is for a password whose "/", "?" or "#" was not escaped.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?#\s]*|[^/?#:@\[\s]*:(?!\d+/)\S*)@")


class IndexSettings(NamedTuple):
    """The package indexes, and how to reach them."""

    indexes: tuple[str, ...]
    find_links: tuple[str, ...]
    certificate: str | None
    client_certificate: str | None
    trusted_hosts: tuple[str, ...]
    proxy: str | None
    proxy_variables: bool
    timeout: float | None
    retries: int
    resume_retries: int

    def with_default(self, index: str) -> IndexSettings:
        return self._replace(indexes=tuple(dict.fromkeys(x or index for x in self.indexes)))

    def pages(self, project: str) -> list[str]:
        name = canonicalize_name(project)
        return [*(f"{index}/{name}/" for index in self.indexes), *self.find_links]


def without_credentials(text: str) -> str:
    """The text, with the user and password taken out of each URL in it."""
    return _CREDENTIALS.sub("", text)


def read_settings() -> IndexSettings:
    """Read pip's and uv's settings. The environment wins over files, and pip over uv."""
    pip_variables = {
        _pip_key(name[4:]): value
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value
    }
    pip_files, uv = _pip_files(), _uv_files()
    pip = pip_files | pip_variables
    named = uv.get("index", [])
    defaults = [
        pip_variables.get("index-url"),
        os.environ.get("UV_DEFAULT_INDEX"),
        os.environ.get("UV_INDEX_URL"),
        pip_files.get("index-url"),
        *(index.get("url") for index in named if index.get("default")),
        uv.get("index-url"),
    ]
    extras = [
        *pip.get("extra-index-url", "").split(),
        *_uv_list("UV_INDEX"),
        *_uv_list("UV_EXTRA_INDEX_URL"),
        *(i["url"] for i in named if "url" in i and not (i.get("default") or i.get("explicit"))),
        *uv.get("extra-index-url", []),
    ]
    offline = env_flag("no-index", environ=pip) or uv.get("no-index")
    indexes = [] if offline else [next(filter(None, defaults), DEFAULT_INDEX), *extras]
    links = [*pip.get("find-links", "").split(), *_uv_list("UV_FIND_LINKS")]
    return IndexSettings(
        indexes=tuple(dict.fromkeys(_unnamed(index).rstrip("/") for index in indexes)),
        find_links=tuple(dict.fromkeys([*links, *uv.get("find-links", [])])),
        certificate=_path(pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")),
        client_certificate=_path(pip.get("client-cert")),
        trusted_hosts=tuple(pip.get("trusted-host", "").split()),
        proxy=pip.get("proxy"),
        proxy_variables=not env_flag("no-proxy-env", environ=pip),
        timeout=_number(pip, "timeout", 0) or None,
        retries=int(_number(pip, "retries", 5)),
        resume_retries=int(_number(pip, "resume-retries", 5)),
    )


def _pip_key(name: str) -> str:
    key = name.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(key, key)


def _path(text: str | None) -> str | None:
    return os.path.expanduser(text) if text else None


def _number(pip: dict[str, str], key: str, default: float) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(pip.get(key) or default)) < math.inf:
            return number
    raise UsageError(f"pip's setting {key} must be a number that is not negative: {pip[key]!r}")


def _uv_list(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _unnamed(index: str) -> str:
    """An index's URL, without the ``name=`` that uv accepts before it."""
    name, equals, url = index.partition("=")
    return url if equals and "/" not in name else index


def _config_folders() -> list[Path]:
    """The folders that may hold configuration, from the lowest priority to the highest."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    others = [
        "/Library/Application Support",
        os.environ.get("PROGRAMDATA"),
        os.path.expanduser("~/Library/Application Support"),
        os.environ.get("APPDATA"),
    ]
    return [Path(folder) for folder in (*system, "/etc", *others, user) if folder]


def _pip_files() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return {}
    name = "pip.ini" if os.name == "nt" else "pip.conf"
    *system, user = (folder / "pip" / name for folder in _config_folders())
    legacy = Path(os.path.expanduser("~/.pip"), name)
    own = [] if chosen and os.path.exists(chosen) else [legacy, user]
    files = [*system, Path("/etc", name), *own, Path(sys.prefix, name), chosen]
    parser = configparser.RawConfigParser()
    try:
        parser.read(filter(None, files), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        cause = without_credentials(str(error))
        raise UsageError(f"cannot read pip's configuration: {cause}") from None
    sections = filter(parser.has_section, ("global", "install", "download"))
    return {_pip_key(key): value for s in sections for key, value in parser.items(s)}


def _uv_files() -> dict[str, Any]:
    if env_flag("UV_NO_CONFIG"):
        return {}
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return _uv_file(Path(chosen))
    settings: dict[str, Any] = {}
    for folder in _config_folders():
        settings |= _uv_file(folder / "uv" / "uv.toml")
    for folder in (Path.cwd(), *Path.cwd().parents):
        if project := _uv_file(folder / "uv.toml") or _uv_file(folder / "pyproject.toml"):
            return settings | project
    return settings


def _uv_file(file: Path) -> dict[str, Any]:
    if not os.path.isfile(file):
        return {}
    table = read_toml(file)
    try:
        if file.name == "pyproject.toml":
            table = table.get("tool", {}).get("uv", {})
        settings = {**table, **table.get("pip", {})}
    except (AttributeError, TypeError):
        raise UsageError(f"cannot read uv's configuration in {file}: it is no table") from None
    for key, (shape, fits) in _UV_SHAPES.items():
        if key in settings and not fits(settings[key]):
            raise UsageError(f"cannot read uv's configuration in {file}: {key} must be {shape}")
    return settings


def _are_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _are_indexes(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("url", ""), str) for item in value
    )


_UV_SHAPES: dict[str, tuple[str, Callable[[object], bool]]] = {
    "index": ("a list of tables with a url, each in double brackets", _are_indexes),
    "index-url": ("a string", lambda value: isinstance(value, str)),
    "extra-index-url": ("a list of strings", _are_strings),
    "find-links": ("a list of strings", _are_strings),
}
