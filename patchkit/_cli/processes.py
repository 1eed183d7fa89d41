"""Child processes that may crash or hang without harm, and that leave none of their own behind.

``run_watched`` runs a command. ``fork_server`` calls functions, each in a child that is forked from
a new interpreter which has imported only patchkit and the modules to preload.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from patchkit._cli.output import say
from patchkit._errors import Contained, UsageError, describe_error

# A script that reads a process group, and kills it unless a second line comes before the pipe
# closes. So the child dies with this process, even on SIGKILL, which no handler can catch.
_WATCHDOG = ["/bin/sh", "-c", 'read group && { read ended || kill -s KILL -- "-$group"; }']


@contextmanager
def watchdog() -> Iterator[int]:
    """Start a process that kills an announced process group when this one ends. Yields its pipe."""
    with subprocess.Popen(
        _WATCHDOG, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        assert process.stdin
        yield process.stdin.fileno()
        process.communicate(b"ended\n")


def announce(pipe: int) -> None:
    """Tell the watchdog this process's group. The child calls it, so it never runs unwatched."""
    os.write(pipe, b"%d\n" % os.getpid())


def end_group(leader: int) -> None:
    """Kill a process group. Workers that outlive a run would hold its ports and devices."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def run_watched(
    command: Sequence[str], variables: Mapping[str, str], output: int, timeout: float | None
) -> int | None:
    """Run a command. Returns its exit status, or ``None`` if time ran out."""
    with watchdog() as pipe:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: announce(pipe),
        )
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            end_group(process.pid)
            process.wait()


_Result = TypeVar("_Result")
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as server; server.serve()"


class Died(NamedTuple):
    """The outcome of a child that ended, or was ended, before its function returned."""

    how: str


class _Job(NamedTuple):
    function: Callable[[], object]
    variables: Mapping[str, str]
    timeout: float


class ForkServer:
    """The client of a process that forks a child for each call."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout

    def call(
        self, function: Callable[[], _Result], variables: Mapping[str, str], timeout: float
    ) -> _Result | Died:
        """Call ``function`` in a child with ``variables`` set. It and its result must pickle."""
        result: _Result | Died = self._ask(_Job(function, variables, timeout))
        return result

    def _ask(self, request: object) -> Any:
        try:
            _send(request, self._requests)
            return pickle.load(self._answers)
        except (EOFError, BrokenPipeError) as error:
            raise UsageError("the fork server has ended; --show-output may say why") from error


@contextmanager
def fork_server(preload: Sequence[str], show_output: bool) -> Iterator[ForkServer]:
    """Start a fork server that has imported ``preload``, and end it afterwards."""
    with watchdog() as pipe:
        process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            env={**os.environ, "PYTHONOPTIMIZE": ""},  # -O would strip every assert
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=2 if show_output else subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: announce(pipe),
        )
        try:
            server = ForkServer(process)
            if problem := server._ask(preload):
                say(f"warning: {problem}")  # the runs that need the module will fail on it
            yield server
        finally:
            end_group(process.pid)
            with suppress(OSError):
                process.communicate()


def serve() -> None:
    """The fork server's main function. What it or a child prints goes to stderr."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    del sys.argv[1:]
    _send(_preload(pickle.load(requests)), answers)
    while requests.peek(1):
        _send(_fork(pickle.load(requests), [requests.fileno(), answers.fileno()]), answers)


def _preload(modules: Sequence[str]) -> str | None:
    for module in modules:
        with Contained() as importing:
            importlib.import_module(module)
        if importing.error is not None:
            return f"cannot preload {module}: {describe_error(importing.error)}"
    gc.freeze()  # a child's collections would otherwise copy all of this process's memory
    return None


def _fork(job: _Job, private: list[int]) -> object:
    with tempfile.NamedTemporaryFile() as result, watchdog() as pipe:
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            os.setsid()
            announce(pipe)
            for descriptor in (pipe, *private):
                os.close(descriptor)
            _run(job, Path(result.name))
        status = _wait(child, job.timeout)
        end_group(child)
        if status is None:
            os.kill(child, signal.SIGKILL)  # it may not have its own group yet
            os.waitpid(child, 0)
            return Died(f"had not finished after {job.timeout:g} s (--timeout)")
        if content := result.read():
            return pickle.loads(content)
    how = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
    return Died(f"ended its process with {how}")


def _run(job: _Job, result: Path) -> NoReturn:
    try:
        os.environ.update(job.variables)
        result.write_bytes(pickle.dumps(job.function()))
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # without waiting for threads; only the result counts


def _wait(child: int, timeout: float) -> int | None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    return None


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
