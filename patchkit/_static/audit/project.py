"""Finds and scans the Python files of the folder or wheel to be audited."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from patchkit._errors import UsageError
from patchkit._static.files.trees import Folder, Tree, module_name
from patchkit._static.plugin.reach import Plugin
from patchkit._static.plugin.scanner import Owns
from patchkit._static.plugin.sites import Scan
from patchkit._static.sources.archives import open_archive

_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages"})


class ImportRoot(NamedTuple):
    plugin: Plugin
    scans: list[Scan]
    prefix: str
    """What turns a path inside the root into one that the user can open."""

    def shown(self, path: str) -> str:
        return Path(os.path.normpath(os.path.join(self.prefix, path))).as_posix()

    @property
    def problems(self) -> list[str]:
        return list(self.plugin.resolver.unreadable.values())


def scan_project(location: Path, is_host: Owns, stack: ExitStack) -> list[ImportRoot]:
    if location.suffix == ".whl" and location.is_file():
        archive = stack.enter_context(open_archive(location, str(location)))
        roots = [_scan(archive, list(archive.python_files("")), "", is_host)]
    else:
        try:
            roots = [_scan_folder(*group, location, is_host) for group in _groups(location).items()]
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not any(root.scans or root.problems for root in roots):
        raise UsageError(f"{location} holds no Python files apart from the host's")
    return roots


def _groups(location: Path) -> dict[Path, list[Path]]:
    """The files by their import root: above the outermost package, or ``src``."""
    location = location.resolve()
    root = location if location.is_dir() else location.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    groups: dict[Path, list[Path]] = {}
    source = root / "src"
    for file in _python_files(location):
        in_source = file.is_relative_to(source) and not (source / "__init__.py").is_file()
        groups.setdefault(source if in_source else root, []).append(file)
    return groups


def _python_files(location: Path) -> Iterator[Path]:
    if location.is_file() and location.suffix == ".py":
        yield location
    for folder, inner, names in os.walk(location):
        inner[:] = sorted(name for name in inner if _holds_source(Path(folder, name)))
        # A name with another dot in it cannot be imported.
        yield from (Path(folder, n) for n in sorted(names) if n.partition(".")[2] == "py")


def _holds_source(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists()
    is_build_output = folder.name == "build" and any(folder.glob("lib*"))
    return not (
        "." in folder.name or folder.name in _NOT_SOURCE or is_environment or is_build_output
    )


def _scan_folder(root: Path, files: list[Path], location: Path, is_host: Owns) -> ImportRoot:
    paths = [file.relative_to(root).as_posix() for file in files]
    packages = frozenset(module_name(path).partition(".")[0] for path in paths)
    prefix = str(root) if location.is_absolute() else os.path.relpath(root)
    return _scan(Folder(root, packages), paths, prefix, is_host)


def _scan(tree: Tree, paths: list[str], prefix: str, is_host: Owns) -> ImportRoot:
    plugin = Plugin(tree, is_host)
    names = [name for name in map(module_name, paths) if not is_host(name.partition(".")[0])]
    return ImportRoot(plugin, list(filter(None, map(plugin.scan, dict.fromkeys(names)))), prefix)
