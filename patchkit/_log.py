"""structlog, set up to write to stderr without reading or changing the host's configuration."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger

_LEVELS = {"debug": 10, "info": 20, "warning": 30, "warn": 30, "error": 40, "critical": 50}
_FORMATS = ("console", "json")

_already_said: set[str] = set()


def get_logger(name: str) -> FilteringBoundLogger:
    """A structlog logger that shares patchkit's level, format and stream.

    ``PATCHKIT_LOG_LEVEL`` and ``PATCHKIT_LOG_FORMAT`` are read for each line.
    """
    # Imported here, so that a module of declarations does not pay for it.
    import structlog

    # Whatever wrap_logger is not given, it takes from the global configuration.
    logger: FilteringBoundLogger = structlog.wrap_logger(
        _Stderr(),
        processors=[_filter_by_level, structlog.processors.format_exc_info, _render],
        wrapper_class=structlog.make_filtering_bound_logger(_LEVELS["debug"]),
        context_class=dict,
        cache_logger_on_first_use=False,
    ).bind(logger=name)
    return logger


def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged it before."""
    if message not in _already_said:
        _already_said.add(message)
        get_logger("patchkit").warning(message)


def _setting(variable: str, choices: tuple[str, ...], default: str) -> str:
    text = os.environ.get(variable, "").strip(" \t\r\n'\"").lower()
    if text in choices:
        return text
    if text:
        warn_once(f"{variable}={text!r} is not one of {', '.join(choices)}; using {default}")
    return default


def _filter_by_level(_stream: object, level: str, entry: EventDict) -> EventDict:
    from structlog import DropEvent

    if _LEVELS[level] < _LEVELS[_setting("PATCHKIT_LOG_LEVEL", tuple(_LEVELS), "info")]:
        raise DropEvent
    return entry


def _render(stream: object, level: str, entry: EventDict) -> str | bytes:
    from structlog.processors import JSONRenderer, TimeStamper, add_log_level

    entry = {"logger": entry["logger"], "pid": os.getpid(), **entry}
    if _setting("PATCHKIT_LOG_FORMAT", _FORMATS, "console") == "json":
        for step in (add_log_level, TimeStamper(fmt="iso", utc=True)):
            entry = step(stream, level, entry)
        return JSONRenderer()(stream, level, entry)
    head = "{} {} [{} pid={}] {}".format(
        level.upper(), time.strftime("%m-%d %H:%M:%S"), *map(entry.pop, ("logger", "pid", "event"))
    )
    traceback = entry.pop("exception", None)
    line = " ".join([head, *(f"{key}={value}" for key, value in entry.items())])
    return f"{line}\n{traceback}" if traceback else line


class _Stderr:
    """Writes to the current ``sys.stderr``.

    structlog's own writers hold a lock, which a forked child would inherit.
    """

    def write(self, line: str) -> None:
        # A closed pipe or a full disk is no reason to stop the host.
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = write
