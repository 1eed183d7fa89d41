"""A host in a checkout, in a site-packages folder, or in its package's own folder."""

from __future__ import annotations

import re
from contextlib import nullcontext
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.utils import canonicalize_name

from patchkit._declare import Host
from patchkit._errors import UsageError
from patchkit._static.files.trees import Folder
from patchkit._static.sources.release import Release

_VERSION_IN_CODE = re.compile(r"""^__version__\b[^\n"']*=\s*["']([^"'\n]+)["']""", re.M)
_VERSION_IN_PROJECT = re.compile(
    r"""^\[project\]\s*$(?:\n(?!\[).*)*?\nversion\s*=\s*["']([^"'\n]+)["']""", re.M
)


def folder_release(folder: Path, host: str, version: str | None) -> Release:
    """The release in a folder."""
    package = Host(host, None).package
    try:
        for root in _roots(folder.resolve(), package):
            metadata = _metadata_folder(root, host)
            packages = frozenset(
                name
                for name in (package, *_listed_packages(metadata))
                if _is_package(root / name) or (root / f"{name}.py").is_file()
            )
            if packages:
                break
        else:
            raise UsageError(f"{folder} holds no package {package}, directly or under src/")
        version = version or _version(root, package, metadata, host)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    return Release(host, version, str(folder), lambda: nullcontext(Folder(root, packages)))


def _roots(folder: Path, package: str) -> list[Path]:
    as_package = [folder.parent] if folder.name == package else []
    if as_package and (folder / "__init__.py").is_file():
        return as_package
    return [folder, folder / "src", *sorted(folder.glob("lib/python*/site-packages")), *as_package]


def _is_package(folder: Path) -> bool:
    return next(folder.rglob("*.py"), None) is not None


def _metadata_folder(root: Path, host: str) -> Path | None:
    for folder in sorted([*root.glob("*.dist-info"), *root.glob("*.egg-info")]):
        if canonicalize_name(re.split(r"-\d", folder.stem)[0]) == canonicalize_name(host):
            return folder
    return None


def _listed_packages(metadata: Path | None) -> set[str]:
    """The import names of a distribution, which need not resemble its own."""
    if metadata is None:
        return set()
    listed = _text(metadata / "top_level.txt").split() or re.findall(
        r"^(\w+)(?:/__init__)?\.py,", _text(metadata / "RECORD"), re.M
    )
    return {name for name in listed if name.isidentifier()}


def _version(root: Path, package: str, metadata: Path | None, host: str) -> str | None:
    project = root.parent if root.name == "src" else root
    headers = [metadata / "METADATA", metadata / "PKG-INFO"] if metadata else []
    for file in filter(Path.is_file, [*headers, project / "PKG-INFO"]):
        fields = BytesHeaderParser().parsebytes(file.read_bytes())
        if canonicalize_name(fields.get("Name", host)) == canonicalize_name(host):
            return fields.get("Version")
    code = [root / package / name for name in ("_version.py", "version.py", "__init__.py")]
    for file in [*code, root / f"{package}.py"]:
        if stated := _VERSION_IN_CODE.search(_text(file)):
            return stated[1]
    stated = _VERSION_IN_PROJECT.search(_text(project / "pyproject.toml"))
    return stated[1] if stated else None


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "replace") if file.is_file() else ""
