"""Finds and scans the Python files of the folder or wheel to be audited."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._errors import UsageError
from patchkit._static.files.trees import Folder, Unreadable, module_name
from patchkit._static.plugin.reach import Plugin
from patchkit._static.plugin.scanner import Owns
from patchkit._static.plugin.sites import Scan
from patchkit._static.sources import Say
from patchkit._static.sources.archives import open_archive


class ImportRoot(NamedTuple):
    """The scanned files under one entry of the import path."""

    plugin: Plugin
    scans: list[Scan]
    prefix: str
    """What turns a path inside the root into one that the user can open."""

    unscanned: list[str]

    def shown(self, path: str) -> str:
        return Path(os.path.normpath(os.path.join(self.prefix, path))).as_posix()

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys([*self.plugin.resolver.unreadable.values(), *self.unscanned]))


def scan_project(
    location: Path,
    is_host: Owns,
    stack: ExitStack,
    say: Say,
    helpers: Collection[Target] = (),
    edits: Mapping[Path, bytes] | None = None,
) -> list[ImportRoot]:
    """Scan a plugin's folder, file or wheel. ``say`` is told of the source that is left out.

    ``helpers`` are configured patch helpers. ``edits`` are read in place of those files.
    """
    plugin = partial(Plugin, is_host=is_host, helpers=helpers)
    left_out: list[str] = []
    if location.suffix == ".whl" and location.is_file():
        archive = stack.enter_context(open_archive(location, str(location)))
        paths = sorted(path for path in archive.wanted if path.endswith(".py"))
        roots = [_scan(plugin(archive), paths, "", is_host, left_out)]
    else:
        try:
            groups = _groups(location.resolve(), left_out).items()
            roots = []
            for root, files in groups:
                paths = [
                    file.relative_to(root).as_posix() for file in sorted(files, key=_files_first)
                ]
                packages = frozenset(module_name(path).partition(".")[0] for path in paths)
                prefix = str(root) if location.is_absolute() else os.path.relpath(root)
                roots.append(
                    _scan(plugin(Folder(root, packages, edits)), paths, prefix, is_host, left_out)
                )
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if left_out:
        say(f"note: not audited: {', '.join(dict.fromkeys(left_out))}")
    if not any(root.scans or root.problems for root in roots):
        raise UsageError(f"{location} holds no Python files apart from the host's")
    return roots


def _groups(location: Path, left_out: list[str]) -> dict[Path, list[Path]]:
    """The files by their import root: above the outermost package, or ``src``."""
    root = location if location.is_dir() else location.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    groups: dict[Path, list[Path]] = {}
    source = root / "src"
    for file in _python_files(location, left_out):
        in_source = file.is_relative_to(source) and not (source / "__init__.py").is_file()
        groups.setdefault(source if in_source else root, []).append(file)
    return groups


def _python_files(location: Path, left_out: list[str]) -> Iterator[Path]:
    if not location.is_dir():
        yield from [location] if location.suffix == ".py" else []
        return
    folders, walked = [location], {location}
    for folder in folders:
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            if not (is_folder or path.suffix == ".py"):
                continue
            if reason := _reason_to_leave_out(path, location):
                if not is_folder or any(path.rglob("*.py")):
                    left_out.append(f"{path.relative_to(location).as_posix()} ({reason})")
            elif not is_folder:
                yield path
            elif not path.is_symlink() or path.resolve() not in walked:
                folders.append(path)
                walked.add(path.resolve())


def _reason_to_leave_out(path: Path, location: Path) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if path.name in ("node_modules", "site-packages") or (path / "pyvenv.cfg").exists():
        return "installed packages"
    if path.name == "build" and any(path.glob("lib*")):
        return "build output"
    if path.is_symlink() and location.is_relative_to(os.path.realpath(path)):
        return "a link to a folder above"
    return None


def _files_first(file: Path) -> tuple[Path, str]:
    return file.parent, file.name


def _scan(
    plugin: Plugin, paths: list[str], prefix: str, is_host: Owns, left_out: list[str]
) -> ImportRoot:
    root = ImportRoot(plugin, [], prefix, [])
    for path in paths:
        package = path.partition("/")[0].removesuffix(".py")
        if is_host(package):
            left_out.append(f"{package} (the host's own)")
            continue
        try:
            root.scans.extend(filter(None, [root.plugin.scan_file(path)]))
        except Unreadable as error:
            root.unscanned.append(str(error))
    return root
