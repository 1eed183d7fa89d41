"""The per-user cache, and writing files so that no reader sees half of one."""

from __future__ import annotations

import gzip
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from patchkit._env import env_path


def cache_folder() -> Path:
    """The folder of this user's cache."""
    caches = env_path("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(env_path("PATCHKIT_CACHE_DIR") or f"{caches}/patchkit")


@contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for writing. It takes the place of ``path`` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def one_writer(path: Path) -> Iterator[None]:
    """Wait for any other process that is updating the file.

    It locks the folder: the file itself is replaced, and one beside it would litter a checkout.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def keep_body(fingerprint: str, text: str) -> None:
    """Keep a reviewed body for later diffs, since the lock file holds no source."""
    if kept_body(fingerprint) is None:
        with suppress(OSError), written_atomically(_body_file(fingerprint)) as file:
            file.write(gzip.compress(text.encode()))


def kept_body(fingerprint: str) -> str | None:
    """The text that ``keep_body`` has stored, unless it is missing or damaged."""
    with suppress(EOFError, OSError, ValueError, zlib.error):
        return gzip.decompress(_body_file(fingerprint).read_bytes()).decode() or None
    return None


def _body_file(fingerprint: str) -> Path:
    return cache_folder() / "bodies" / f"{fingerprint}.gz"
