"""A host in a git clone, at any ref. The work tree is neither read nor changed."""

from __future__ import annotations

import os
import subprocess
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.version import InvalidVersion, Version

from patchkit._declare import Host
from patchkit._errors import UsageError
from patchkit._static.sources.folders import folder_release
from patchkit._static.sources.release import Release

_PLAIN_CHECKOUT = [
    *(
        "-c",
        "core.sparseCheckout=false",
        "-c",
        "core.splitIndex=false",
        "-c",
        "submodule.recurse=false",
    ),
    *("-c", "filter.lfs.process=", "-c", "filter.lfs.smudge=", "-c", "filter.lfs.required=false"),
]


def git_release(source: str, host: str) -> Release:
    """The release at ``git+PATH@REF``, or ``git+PATH@REF@VERSION``. Without a ref it is ``HEAD``.

    The commit is checked out into a temporary folder, which is then read like any other.
    """
    text = source.removeprefix("git+").removeprefix("file://")
    splits = [(text, "HEAD"), *((text[:i], text[i + 1 :]) for i, c in enumerate(text) if c == "@")]
    places = ((Path(os.path.expanduser(folder)), ref) for folder, ref in splits if folder)
    clone, ref = next((place for place in places if os.path.isdir(place[0])), (None, ""))
    if clone is None:
        raise UsageError(f"{source!r} names no folder; clone it first, and give git+PATH@REF")
    git_folder = _git(clone, "rev-parse", "--absolute-git-dir").rstrip("\n")
    inside = _git(clone, "rev-parse", "--show-prefix").rstrip("\n")
    ref, commit, version = _commit(clone, ref)
    scratch = TemporaryDirectory(prefix="patchkit-")
    top = (
        Path(git_folder).parent.name
        if inside or git_folder.endswith("/.git")
        else clone.resolve().name
    )
    files = Path(scratch.name, "files", top)
    files.mkdir(parents=True)
    options = [f"--git-dir={git_folder}", f"--work-tree={files}", *_PLAIN_CHECKOUT]
    _git(files, *options, "read-tree", "--reset", "-u", commit, index=f"{scratch.name}/index")
    try:
        release = folder_release(files / inside, host, version or _version(clone, commit, ref))
    except UsageError:
        raise UsageError(
            f"{source} holds no package {Host(host, None).package}, directly or under src/"
        ) from None
    release = replace(release, origin=source if "@" in text else f"{source}@HEAD")
    weakref.finalize(release, scratch.cleanup)
    return release


def _commit(clone: Path, text: str) -> tuple[str, str, str | None]:
    """The ref, its commit, and the version that is stated after it."""
    readings: list[tuple[str, str | None]] = [(text, None)]
    ref, _, stated = text.rpartition("@")
    with suppress(InvalidVersion):
        readings += [(ref, str(Version(stated)))] if ref else []
    for name, version in readings:
        with suppress(UsageError):
            arguments = "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
            return name, _git(clone, *arguments).strip(), version
    raise UsageError(f"the clone {clone} has no branch, tag or commit {readings[-1][0]!r}")


def _version(clone: Path, commit: str, ref: str) -> str | None:
    """The commit's version: its tag's, or else one just after the last tag's and unequal to it."""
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


def _git(folder: Path, *arguments: str, index: str | None = None) -> str:
    # Drop the variables that, inside a git hook, point to the plugin's own repository.
    variables = {
        k: v
        for k, v in os.environ.items()
        if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    variables |= {"GIT_INDEX_FILE": index} if index else {}
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, env=variables)
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise UsageError(
            f"git cannot read {folder}: {done.stderr.decode(errors='replace').strip()}"
        )
    return os.fsdecode(done.stdout)
