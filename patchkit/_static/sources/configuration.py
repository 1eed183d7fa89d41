"""Finds the package indexes that the user has configured for pip or for uv."""

from __future__ import annotations

import configparser
import importlib
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from patchkit._env import env_flag
from patchkit._errors import UsageError

_INSTALLERS = (
    ("uv", "pip"),
    (sys.executable, "-m", "pip"),
    (os.path.join(sys.base_prefix, "bin", "python3"), "-m", "pip"),
    ("pip3",),
    ("pip",),
)


class IndexSettings(NamedTuple):
    indexes: tuple[str, ...]
    find_links: tuple[str, ...]
    certificate: str | None


def read_settings() -> IndexSettings:
    """The environment wins over files, and pip over uv; their extra indexes add up."""
    pip_variables = {
        name[4:].lower().replace("_", "-"): value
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
    indexes = (
        [] if offline else [next(filter(None, defaults), None) or _installers_index(), *extras]
    )
    links = [*pip.get("find-links", "").split(), *_uv_list("UV_FIND_LINKS")]
    return IndexSettings(
        tuple(dict.fromkeys(_unnamed(index).rstrip("/") for index in indexes)),
        tuple(dict.fromkeys([*links, *uv.get("find-links", [])])),
        pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE"),
    )


@cache
def _installers_index() -> str:
    """The index that pip or uv uses when none is configured. Only their help tells it."""
    for installer in _INSTALLERS:
        with suppress(OSError):
            command = [*installer, "install", "--help"]
            usage = subprocess.run(command, capture_output=True, text=True).stdout
            if found := re.search(r"--index-url.*?default:?\s+<?(https?://[^\s>)]+)", usage, re.S):
                return found[1]
    raise UsageError("no package index is configured, and no pip or uv is here; set PIP_INDEX_URL")


def _uv_list(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _unnamed(index: str) -> str:
    """uv accepts ``name=url``."""
    name, equals, url = index.partition("=")
    return url if equals and "/" not in name else index


def _config_folders() -> list[Path]:
    """From the weakest to the strongest."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    others = [os.path.expanduser("~/Library/Application Support"), os.environ.get("APPDATA")]
    return [Path(folder) for folder in (*system, "/etc", *others, user) if folder]


def _pip_files() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return {}
    name = "pip.ini" if os.name == "nt" else "pip.conf"
    *system, user = (folder / "pip" / name for folder in _config_folders())
    legacy = Path(os.path.expanduser("~/.pip"), name)
    files = [*system, Path("/etc", name), legacy, user, Path(sys.prefix, name), chosen]
    parser = configparser.RawConfigParser()
    try:
        parser.read(filter(None, files), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read pip's configuration: {error}") from error
    sections = filter(parser.has_section, ("global", "install", "download"))
    return {key.replace("_", "-"): value for s in sections for key, value in parser.items(s)}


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
    try:
        toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
        table = toml.loads(file.read_text("utf-8-sig"))
    except ImportError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read uv's configuration in {file}: {error}") from error
    if file.name == "pyproject.toml":
        table = table.get("tool", {}).get("uv", {})
    return {**table, **table.get("pip", {})}
