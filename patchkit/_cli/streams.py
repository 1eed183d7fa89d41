"""stdout and stderr, either of which may be closed, full, or unable to spell a character."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

from patchkit._errors import UsageError


def say(message: str, end: str = "\n") -> None:
    """Write progress or a warning to stderr. That nobody can hear it changes no result."""
    with suppress(OSError, ValueError):
        _write(sys.stderr, message + end)


class _Collected(io.StringIO):
    def __init__(self, destination: TextIO) -> None:
        super().__init__()
        self._destination = destination

    def isatty(self) -> bool:
        return self._destination.isatty()


@contextmanager
def collected_stdout() -> Iterator[None]:
    """Print in one piece at the end, so that a failure to write is told from any other."""
    if sys.stdout is None:
        raise UsageError("cannot write the output: stdout is closed")
    if sys.stderr is None:
        _discard(2)  # or the next file to be opened would receive the warnings
    output = _Collected(sys.stdout)
    try:
        with redirect_stdout(output):
            yield
    finally:
        try:
            _write(sys.stdout, output.getvalue())
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UsageError(f"cannot write the output: {error.strerror}") from error


@contextmanager
def foreign_code() -> Iterator[None]:
    """Keep what the code prints out of the report, from C too, and undo a change of folder."""
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        saved = os.dup(1)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 1)
        os.dup2(2, 1)
        # A stream of its own, which the code may wrap, close or keep.
        stream = open(2, "w", errors="backslashreplace", buffering=1, closefd=False)  # noqa: SIM115
        for flushed in filter(None, (stream, sys.__stdout__)):
            stack.callback(_flush, flushed)
        stack.enter_context(redirect_stdout(stream))
        yield


def _flush(stream: TextIO) -> None:
    with suppress(OSError, ValueError):
        stream.flush()


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python flushes again as it exits, and would turn a second failure into status 120.
        _discard(stream.fileno())
        raise


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
