"""Printing: tables, JSON, and streams that may be closed, full or unable to spell a character."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

from patchkit._errors import UsageError


def say(message: str, end: str = "\n") -> None:
    """Write progress or a warning to stderr, ignoring any failure to write."""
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
    """Buffer stdout and print it at the end, to tell a failure to write from other errors."""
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
        # The code gets a stream of its own, which it may wrap, close or keep.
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


def print_json(**document: object) -> None:
    """Print a JSON document, with the number of its schema."""
    print(json.dumps({"schema": 1, **document}, indent=2))


def terminal_width() -> int:
    """The columns that output may take. A pipe counts as 100 wide, unless ``COLUMNS`` is set."""
    return shutil.get_terminal_size((100, 24)).columns


def print_wrapped(text: str, indent: int = 0) -> None:
    """Print a paragraph, with its later lines indented further. A pipe gets it as one line."""
    lines = _wrapped(text, terminal_width() - indent - 2) if sys.stdout.isatty() else [text]
    print(" " * indent + f"\n{' ' * (indent + 2)}".join(lines))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], fit: bool = False) -> None:
    """Print aligned columns, of which the last may be prose.

    On a terminal, or with ``fit``, the prose is wrapped. It goes below its row if there is no room.
    """
    lines = [[title.upper() for title in header], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    margin, width = sum(widths) + 2 * len(widths), terminal_width()
    is_below = width - margin < min(30, max(len(line[-1]) for line in lines))
    for number, (*cells, last) in enumerate(lines):
        if (fit or sys.stdout.isatty()) and not is_below:
            last = f"\n{' ' * margin}".join(_wrapped(last, width - margin))
        elif fit or sys.stdout.isatty():
            last = "".join(f"\n    {line}" for line in _wrapped(last, width - 4) if number)
        row = "  ".join([*map(str.ljust, cells, widths), last])
        print("\n".join(map(str.rstrip, row.split("\n"))))


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, max(width, 20), break_on_hyphens=False)
