"""The files through which ``patchkit status`` sees other processes.

A file is a series of JSON lines. The first, a full report, arrives by rename; each later one lists
what has changed, and counts only once its newline is there. So a reader never sees half an update,
and a patch that is applied lazily costs one line instead of a new report.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from patchkit._env import env_path
from patchkit._errors import describe_error

SUFFIX = ".jsonl"
_EXITING = 0x4  # Linux's PF_EXITING flag: the process is dead, but still freeing its memory


class State(NamedTuple):
    """One patch in one process, with the fields of its ``Outcome``."""

    status: str
    reason: str
    premature: bool
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Published:
    """One engine's report in one live process."""

    pid: int
    role: str
    set: str
    patches: dict[str, State]
    role_is_given: bool = False
    """False where the role is only the name of the process."""


def folder() -> Path:
    """The folder of this user's status files."""
    parent = env_path("PATCHKIT_STATUS_DIR") or env_path("TMPDIR") or "/tmp"
    return Path(parent, f"patchkit-{os.getuid()}")


def require_private(path: Path) -> None:
    """Raise ``PermissionError`` unless only this user can enter the folder."""
    info = path.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{path} is not a folder that only this user can enter")


def birth(pid: int) -> str | None:
    """A process's start time, or ``None`` if it is dead. It tells apart reuses of one pid."""
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return None
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (OSError, ValueError):
        return "unknown"
    return None if state in "ZX" or int(fields[5]) & _EXITING else fields[18]


def ancestors(pid: int) -> Iterator[int]:
    """A process's parent, the parent of that, and so on, as far as ``/proc`` tells."""
    with suppress(OSError, ValueError):
        while pid := int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]):
            yield pid


def file_name(engine_number: int) -> str:
    """The name of one engine's status file in this process."""
    return f"{_pid_namespace()}-{os.getpid()}-{birth(os.getpid())}-{engine_number}{SUFFIX}"


def live_files(path: Path) -> Iterator[Path]:
    """The files of living processes. Those of dead ones are deleted on the way."""
    ours = _pid_namespace()
    for file in sorted(path.iterdir()):
        namespace, _, rest = file.name.partition("-")
        pid, _, rest = rest.partition("-")
        if namespace != ours or not pid.isdecimal():
            continue
        if birth(int(pid)) != rest.partition("-")[0]:
            with suppress(OSError):
                file.unlink()
        elif file.suffix == SUFFIX:
            yield file


def read_all(complain: Callable[[str], None]) -> list[Published]:
    """The reports of living processes. ``complain`` is told of each that cannot be read."""
    path = folder()
    if not path.exists():
        return []
    require_private(path)
    reports = []
    for file in live_files(path):
        try:
            reports.append(_read(file))
        except FileNotFoundError:
            continue  # its process has just ended
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            complain(f"cannot read the report {file}: {describe_error(error)}")
    return reports


def count_foreign() -> int:
    """The number of reports from other containers, whose processes cannot be seen from here."""
    ours = f"{_pid_namespace()}-"
    return sum(not file.name.startswith(ours) for file in folder().glob(f"*{SUFFIX}"))


def _read(file: Path) -> Published:
    first, *updates = map(json.loads, file.read_text().split("\n")[:-1])
    patches = {
        id: State(s["status"], s["reason"], s["premature"], tuple(s.get("warnings", ())))
        for line in (first, *updates)
        for id, s in line["patches"].items()
    }
    is_given = bool(first.get("role_is_given"))
    return Published(int(first["pid"]), str(first["role"]), str(first["set"]), patches, is_given)


def _pid_namespace() -> str:
    """The id of this pid namespace. Containers that share a folder may have the same pids."""
    try:
        return str(os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return "0"
