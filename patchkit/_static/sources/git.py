"""A host in a git clone, at any ref. The work tree is neither read nor changed."""

from __future__ import annotations

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from patchkit._declare import Host
from patchkit._errors import UsageError
from patchkit._static.files.trees import Tree
from patchkit._static.sources.release import Release


def git_release(source: str, host: str) -> Release:
    """From ``git+PATH@REF``. Both may hold an ``@``, and without a ref it is ``HEAD``."""
    text = source.removeprefix("git+").removeprefix("file://")
    splits = [(text, "HEAD"), *((text[:i], text[i + 1 :]) for i, c in enumerate(text) if c == "@")]
    places = ((Path(os.path.expanduser(folder)), ref) for folder, ref in splits if folder)
    clone, ref = next((place for place in places if os.path.isdir(place[0])), (None, ""))
    if clone is None:
        raise UsageError(f"{source!r} names no folder; clone it first, and give git+PATH@REF")
    _git(clone, "rev-parse", "--git-dir")
    try:
        commit = _git(
            clone, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        ).strip()
    except UsageError:
        raise UsageError(f"the clone {clone} has no branch, tag or commit {ref!r}") from None
    package = Host(host, None).package
    for root in ("", "src/"):
        paths = (f"{root}{package}", f"{root}{package}.py")
        listing = _git(clone, "ls-tree", "-r", "-z", "--full-tree", commit, "--", *paths)
        entries = (entry.split(None, 3) for entry in listing.split("\0") if entry)
        blobs = {path.removeprefix(root): id for _, kind, id, path in entries if kind == "blob"}
        if blobs:
            return Release(host, _version(clone, commit, ref), source, partial(_open, clone, blobs))
    raise UsageError(f"{source} holds no package {package}, directly or under src/")


def _version(clone: Path, commit: str, ref: str) -> str | None:
    """A tag's own; else one just after the last tag's, which is not equal to it in any range."""
    if tagged := _versions([ref.removeprefix("refs/tags/")], clone, "--points-at", commit):
        return str(max(tagged.values()))
    if tagged := _versions(None, clone, "--points-at", commit):
        return str(max(tagged.values()))
    if not (earlier := _versions(None, clone, "--merged", commit)):
        return None
    tag = max(earlier, key=earlier.__getitem__)
    distance = _git(clone, "rev-list", "--count", f"refs/tags/{tag}..{commit}").strip()
    number = [*earlier[tag].release, 0, 0][: max(len(earlier[tag].release), 3)]
    return f"{'.'.join(map(str, number))}.{distance}+g{commit[:9]}"


def _versions(among: list[str] | None, clone: Path, *selection: str) -> dict[str, Version]:
    found = {}
    for tag in _git(clone, "tag", "--no-column", *selection).split():
        with suppress(InvalidVersion):
            if among is None or tag in among:
                found[tag] = Version(tag)
    return found


def _git(clone: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", clone, *arguments], capture_output=True, env=_plain())
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise UsageError(f"git cannot read {clone}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)


def _plain() -> dict[str, str]:
    """Inside a git hook, these would lead to the plugin's own repository."""
    return {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}


class _Commit(Tree):
    def __init__(self, reader: subprocess.Popen[bytes], blobs: dict[str, str]) -> None:
        self._reader, self._blobs = reader, blobs
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in blobs:
            while path:
                path, _, leaf = path.rpartition("/")
                self._folders[path].add(leaf)

    def read(self, path: str) -> bytes | None:
        if path not in self._blobs:
            return None
        assert self._reader.stdin and self._reader.stdout
        self._reader.stdin.write(f"{self._blobs[path]}\n".encode())
        self._reader.stdin.flush()
        header = self._reader.stdout.readline().split()
        if len(header) != 3:
            raise UsageError(f"git cannot read {path}: the clone lacks it")
        return self._reader.stdout.read(int(header[2]) + 1)[:-1]

    def entries(self, folder: str) -> list[str]:
        return list(self._folders.get(folder, ()))

    def holds(self, package: str) -> bool:
        return package in self._folders or f"{package}.py" in self._blobs


@contextmanager
def _open(clone: Path, blobs: dict[str, str]) -> Iterator[Tree]:
    command = ["git", "-C", str(clone), "cat-file", "--batch"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_plain()
    ) as reader:
        yield _Commit(reader, blobs)
