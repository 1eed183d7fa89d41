"""Keeps an engine's report on disk for ``patchkit status``. No failure here reaches the host."""

from __future__ import annotations

import atexit
import json
import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from patchkit import _status_files as files
from patchkit._env import env_flag
from patchkit._runtime.lock import LOCK
from patchkit._runtime.reporting.report import Outcome

_publishers: weakref.WeakSet[Publisher] = weakref.WeakSet()


class Publisher:
    """Writes one engine's report to its status file."""

    def __init__(self, set_name: str, engine_number: int) -> None:
        self._set_name = set_name
        self._engine_number = engine_number
        self._role: str | None = None
        self._outcomes: dict[str, Outcome] = {}
        self._is_on = False
        self._is_forked = False
        self._file: Path | None = None
        _publishers.add(self)

    @property
    def role(self) -> str:
        if self._role is not None:
            return self._role
        processes = sys.modules.get("multiprocessing.process")
        name: str = processes.current_process().name if processes else "MainProcess"
        return "ForkedProcess" if self._is_forked and name == "MainProcess" else name

    def set_role(self, role: str) -> None:
        with LOCK:
            self._role = str(role)
            self._write_whole()

    def start(self) -> None:
        self._is_on = hasattr(os, "getuid") and env_flag("PATCHKIT_STATUS", True)
        _retract_when_child_ends(os.getpid())

    def update(self, news: list[Outcome]) -> None:
        self._outcomes.update((outcome.id, outcome) for outcome in news)
        if self._file is None or len(news) == len(self._outcomes):
            self._write_whole()
        elif news:
            try:
                _write_line(self._file, os.O_APPEND, patches=_as_json(news))
            except OSError:
                self._write_whole()

    def retract(self) -> None:
        self._is_on = False
        self._remove()

    def after_fork(self) -> None:
        self._role, self._file, self._is_forked = None, None, True
        self._write_whole()
        # multiprocessing names the process only after the interpreter's own fork hooks have run.
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(self, Publisher._in_named_child)

    def _in_named_child(self) -> None:
        self._write_whole()
        _retract_when_child_ends(os.getpid())

    def _write_whole(self) -> None:
        if not (self._is_on and self._outcomes):
            return
        draft = None
        try:
            folder = files.folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.require_private(folder)
            if self._file is None and not self._is_forked:
                # Delete the files of processes that were killed before they could do so.
                list(files.live_files(folder))
            file = folder / files.file_name(self._engine_number)
            draft = file.with_suffix(".draft")
            _write_line(
                draft,
                os.O_CREAT | os.O_TRUNC,
                pid=os.getpid(),
                role=self.role,
                role_is_given=self._role is not None,
                set=self._set_name,
                patches=_as_json(self._outcomes.values()),
            )
            self._file = draft.replace(file)
        except OSError:
            # Remove the report rather than leave an outdated one.
            self._remove()
            if draft:
                with suppress(OSError):
                    draft.unlink()

    def _remove(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.unlink()


def _as_json(outcomes: Iterable[Outcome]) -> dict[str, dict[str, object]]:
    return {
        o.id: {
            "status": o.status,
            "reason": o.reason,
            "premature": o.premature,
            "warnings": o.warnings,
        }
        for o in outcomes
    }


def _write_line(path: Path, flags: int, **document: object) -> None:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "w") as stream:
        stream.write(f"{json.dumps(document)}\n")


def _after_fork() -> None:
    for publisher in list(_publishers):
        publisher.after_fork()


@atexit.register
def _at_exit() -> None:
    folders = {publisher._file.parent for publisher in _publishers if publisher._file}
    for publisher in list(_publishers):
        publisher.retract()
    for folder in folders:  # a host may end by killing its children
        with suppress(OSError):
            list(files.live_files(folder))


@cache
def _retract_when_child_ends(pid: int) -> None:
    """Remove the status files when a multiprocessing child ends: a forked one skips ``atexit``."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _at_exit, exitpriority=-100)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
