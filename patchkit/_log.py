"""Logging to stderr that neither reads nor changes the host's configuration."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import Any

_LEVELS = {"debug": 10, "info": 20, "warning": 30, "warn": 30, "error": 40, "critical": 50}
_FORMATS = ("console", "json")

_already_said: set[str] = set()


class Logger:
    """A logger that costs nothing until it has something to say.

    ``PATCHKIT_LOG_LEVEL`` and ``PATCHKIT_LOG_FORMAT`` are read at each call.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def debug(self, event: str, **fields: object) -> None:
        self._log("debug", event, fields)

    def info(self, event: str, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._log("warning", event, fields)

    def error(self, event: str, **fields: object) -> None:
        self._log("error", event, fields)

    def _log(self, level: str, event: str, fields: dict[str, object]) -> None:
        if _LEVELS[level] >= _LEVELS[_setting("PATCHKIT_LOG_LEVEL", tuple(_LEVELS), "info")]:
            _emit(self.name, level, event, fields)


def get_logger(name: str) -> Logger:
    """A logger that shares patchkit's level, format and stream."""
    return Logger(name)


def warn_once(logger: Logger, message: str) -> None:
    if _is_new(message):
        logger.warning(message)


def _is_new(message: str) -> bool:
    new = message not in _already_said
    _already_said.add(message)
    return new


def _setting(variable: str, choices: tuple[str, ...], default: str) -> str:
    text = os.environ.get(variable, "").strip(" \t\r\n'\"").lower()
    if text in choices:
        return text
    if text:
        complaint = f"{variable}={text!r} is not one of {', '.join(choices)}; using {default}"
        if _is_new(complaint):
            _emit("patchkit", "warning", complaint, {})
    return default


class _Stderr:
    """Writes to whatever ``sys.stderr`` is now, in one piece and without a lock to inherit."""

    def write(self, line: str) -> None:
        # A closed pipe or a full disk is no reason to stop the host.
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = write


def _emit(name: str, level: str, event: str, fields: dict[str, object]) -> None:
    as_json = _setting("PATCHKIT_LOG_FORMAT", _FORMATS, "console") == "json"
    context = {"logger": name, "pid": os.getpid()}
    # Importing structlog, and with it rich, costs every process more than most patches do.
    if as_json or "exc_info" in fields:
        # It fails in the import hook of a module that structlog itself is importing.
        with suppress(AttributeError, ImportError):
            getattr(_structlog(context, as_json), level)(event, **fields)
            return
    _Stderr().write(_render_line(None, level, {**context, **fields, "event": event}))


def _structlog(context: dict[str, Any], as_json: bool) -> Any:
    import structlog

    steps = structlog.processors
    rendering: list[Any] = (
        [steps.add_log_level, steps.TimeStamper(fmt="iso", utc=True), steps.JSONRenderer()]
        if as_json
        else [_render_line]
    )
    # Built by hand, because get_logger and wrap_logger fall back on the global configuration.
    return structlog.BoundLogger(_Stderr(), [steps.format_exc_info, *rendering], context)


def _render_line(_logger: object, level: str, entry: dict[str, Any]) -> str:
    head = "{} {} [{} pid={}] {}".format(
        level.upper(), time.strftime("%m-%d %H:%M:%S"), *map(entry.pop, ("logger", "pid", "event"))
    )
    traceback = entry.pop("exception", None)
    line = " ".join([head, *(f"{key}={value}" for key, value in entry.items())])
    return f"{line}\n{traceback}" if traceback else line
