"""Runs the command that ``patchkit bisect`` was given, and leaves none of it behind."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field

from patchkit._cli.streams import say
from patchkit._env import env_list
from patchkit._errors import UsageError

# Reads a process group, and kills it unless a second line comes before the pipe closes. So the
# command ends however bisect does, by SIGKILL too, which no signal handler could arrange.
_WATCHDOG = ["/bin/sh", "-c", 'read group && { read ended || kill -s KILL -- "-$group"; }']


class Flaky(Exception):
    """The command both passed and failed with the same patches on."""


class OutOfRuns(Exception):
    """The command has been run as often as is allowed."""


@dataclass
class Trials:
    command: list[str]
    suspects: list[str]
    timeout: float | None
    show_output: bool
    max_runs: int
    runs: int = 0
    results: dict[frozenset[str], bool] = field(default_factory=dict)

    def fails(self, enabled: frozenset[str]) -> bool:
        if enabled not in self.results:
            self.results[enabled] = self._try(enabled, "")
        return self.results[enabled]

    def repeat(self, enabled: frozenset[str], times: int) -> None:
        """Raise ``Flaky`` unless the result stays the same."""
        first = self.fails(enabled)
        if any(self._try(enabled, ", again") != first for _ in range(times)):
            raise Flaky(f"{len(enabled)} of {len(self.suspects)} patches on")

    def _try(self, enabled: frozenset[str], remark: str) -> bool:
        if self.runs == self.max_runs:
            raise OutOfRuns
        self.runs += 1
        started = time.monotonic()
        run = f"run {self.runs}: {len(enabled)} of {len(self.suspects)} patches on{remark}"
        say(f"{run} ...", end="\n" if self.show_output else " ")
        status = self._run([id for id in self.suspects if id not in enabled])
        result = {0: "passes", None: "times out"}.get(status, f"fails with status {status}")
        say(f"{result} ({time.monotonic() - started:.1f} s)")
        return status != 0

    def _run(self, disabled: list[str]) -> int | None:
        with subprocess.Popen(
            _WATCHDOG, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        ) as watchdog:
            assert watchdog.stdin
            process = self._start(disabled, watchdog.stdin.fileno())
            try:
                return process.wait(self.timeout)
            except subprocess.TimeoutExpired:
                return None
            finally:
                # Workers that outlive a run would hold its ports and devices during the next.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                watchdog.communicate(b"ended\n")

    def _start(self, disabled: list[str], watchdog: int) -> subprocess.Popen[bytes]:
        output = 2 if self.show_output else subprocess.DEVNULL
        try:
            return subprocess.Popen(
                self.command,
                env={**os.environ, "PATCHKIT_DISABLE": also_disabled(disabled)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # The child announces itself, so that it is never running unwatched.
                preexec_fn=lambda: os.write(watchdog, b"%d\n" % os.getpid()),
            )
        except OSError as error:
            say("")
            raise UsageError(f"cannot run {self.command[0]}: {error.strerror}") from error


def also_disabled(ids: list[str]) -> str:
    """A value for ``PATCHKIT_DISABLE`` that adds these patches to what it holds now."""
    return ",".join([*env_list("PATCHKIT_DISABLE"), *ids])
