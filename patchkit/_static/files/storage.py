"""The per-user cache, and writing files so that no reader sees half of one."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from patchkit._env import env_text


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(env_text("PATCHKIT_CACHE_DIR") or f"{caches}/patchkit"))


@contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def keep_body(fingerprint: str, text: str) -> None:
    """Keep a reviewed body for later diffs, since the lock file holds no source."""
    with suppress(OSError), written_atomically(cache_folder() / "bodies" / fingerprint) as file:
        file.write(text.encode())


def kept_body(fingerprint: str) -> str | None:
    with suppress(OSError, ValueError):
        return (cache_folder() / "bodies" / fingerprint).read_text("utf-8")
    return None
