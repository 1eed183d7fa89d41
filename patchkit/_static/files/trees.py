"""Where Python source is read from: a folder, an archive, or the import path."""

from __future__ import annotations

import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

from patchkit._errors import UsageError

COMPILED_SUFFIXES = (".so", ".pyd", ".pyc")


class Unreadable(UsageError):
    """A source file cannot be read, decoded or parsed by this Python."""


class Tree(ABC):
    """Files under an import root, named by paths such as ``"package/module.py"``."""

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """The file's content, or ``None`` where there is no such file."""

    @abstractmethod
    def entries(self, folder: str) -> list[str]:
        """The names directly inside a folder; none where there is no such folder."""

    @abstractmethod
    def holds(self, package: str) -> bool:
        """Whether a top-level package belongs to the tree. All else is outside, and unknown."""

    def python_files(self, folder: str) -> Iterator[str]:
        for name in sorted(self.entries(folder)):
            path = f"{folder}/{name}" if folder else name
            if name.endswith(".py"):
                yield path
            elif name.isidentifier() and name != "__pycache__":
                yield from self.python_files(path)

    def source_of(self, module: str) -> tuple[str, bytes] | None:
        """A module's path and content."""
        stem = module.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            content = self.read(path)
            if content is not None:
                return path, content
        return None


def module_name(path: str) -> str:
    """The module that a path inside an import root holds."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class _OnDisk(Tree):
    @abstractmethod
    def _locate(self, path: str) -> list[Path]: ...

    def read(self, path: str) -> bytes | None:
        return next((file.read_bytes() for file in self._locate(path) if file.is_file()), None)

    def entries(self, folder: str) -> list[str]:
        # Leave out links to a parent folder, which would make a walk endless.
        return [
            entry.name
            for place in self._locate(folder)
            if place.is_dir()
            for entry in list(os.scandir(place))
            if not (entry.is_symlink() and place.resolve().is_relative_to(os.path.realpath(entry)))
        ]


class Folder(_OnDisk):
    """The named packages of an import root."""

    def __init__(
        self, root: Path, packages: frozenset[str], edits: Mapping[Path, bytes] | None = None
    ) -> None:
        """``edits`` are read in place of those files."""
        self.root, self._edits = root, edits or {}
        self._packages = packages

    def read(self, path: str) -> bytes | None:
        return self._edits.get(self.root / path) or super().read(path)

    def holds(self, package: str) -> bool:
        return package in self._packages

    def _locate(self, path: str) -> list[Path]:
        return [self.root / path]


class ImportPath(_OnDisk):
    """Whatever this interpreter could import, located without importing it."""

    def __init__(self, only: str | None = None) -> None:
        self._only = only

    def holds(self, package: str) -> bool:
        if self._only not in (None, package):
            return False
        return bool(self._locate(package) or self._locate(f"{package}.py"))

    def read(self, path: str) -> bytes | None:
        try:
            return super().read(path)
        except OSError as error:
            raise Unreadable(f"cannot read {error.filename}: {error.strerror}") from error

    def _locate(self, path: str) -> list[Path]:
        head, _, rest = path.partition("/")
        package = head.removesuffix(".py")
        if package in sys.modules:
            spec = getattr(sys.modules[package], "__dict__", {}).get("__spec__")
        else:
            spec = importlib.util.find_spec(package) if package.isidentifier() else None
        if spec is None:
            return []
        if spec.submodule_search_locations is not None:
            folders = map(Path, spec.submodule_search_locations)
            return [folder / rest for folder in folders if head == package and folder.is_dir()]
        is_source = head != package and (spec.origin or "").endswith(".py")
        return [Path(spec.origin or "")] if is_source else []
