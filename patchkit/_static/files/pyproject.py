"""A plugin's ``pyproject.toml``: its ``[tool.patchkit]`` table, and its entry points."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

from patchkit._declare import Target
from patchkit._errors import DeclarationError, UsageError
from patchkit._suggest import did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {"host": "a string", "since": "a string", "patch-helpers": "a list of strings"}


class ProjectSettings(NamedTuple):
    """What ``audit`` takes from the file."""

    folder: Path
    host: str | None = None
    since: str | None = None
    patch_helpers: tuple[Target, ...] = ()
    entry_points: tuple[str, ...] = ()


def read_toml(file: Path) -> dict[str, Any]:
    """The file's tables."""
    try:
        document: dict[str, Any] = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error
    return document


def project_settings(location: Path) -> ProjectSettings:
    """The settings in the nearest ``pyproject.toml`` at or above a plugin's folder."""
    folders = (location.resolve(), *location.resolve().parents)
    file = next((f / "pyproject.toml" for f in folders if (f / "pyproject.toml").is_file()), None)
    if file is None:
        return ProjectSettings(location)
    document = read_toml(file)
    table = _table(file, document, "tool", "patchkit")
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(
                f"{file}: [tool.patchkit] has no key {key!r}{did_you_mean(key, _KEYS)}"
            )
        items = value if isinstance(value, list) else [value]
        if isinstance(value, list) != (key == "patch-helpers") or not all(
            isinstance(x, str) for x in items
        ):
            raise UsageError(f"{file}: {key} in [tool.patchkit] must be {_KEYS[key]}")
    try:
        helpers = tuple(map(Target.parse, table.get("patch-helpers", ())))
    except DeclarationError as error:
        raise UsageError(f"{file}: in patch-helpers, {error}") from error
    groups = _table(file, document, "project", "entry-points")
    points = [str(x) for name in groups for x in _table(file, groups, name).values()]
    return ProjectSettings(
        file.parent, table.get("host"), table.get("since"), helpers, tuple(points)
    )


def _table(file: Path, document: dict[str, Any], *path: str) -> dict[str, Any]:
    for name in path:
        document = document.get(name, {})
        if not isinstance(document, dict):
            raise UsageError(f"{file}: {name} must be a table")
    return document
