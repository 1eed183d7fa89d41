"""Runs commands side by side, up to a deadline, and leaves no process behind."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpu_check import ROOT

PASSED, FAILED, LATE, NOT_RUN = "passed", "failed", "out of time", "not run"


@dataclass
class Job:
    name: str
    command: Sequence[str]
    status: str = NOT_RUN
    seconds: float = 0
    output: str = ""


class _Running:
    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        self.job = job
        self._start = time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def end(self) -> None:
        code = self.process.poll()
        with suppress(ProcessLookupError):  # its engines too, which would keep the GPU busy
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.job.status = LATE if code is None else FAILED if code else PASSED
        self.job.seconds = round(time.monotonic() - self._start, 1)
        with self._log as log:
            log.seek(0)
            self.job.output = log.read().decode(errors="replace")


def run(
    jobs: Sequence[Job], environment: Mapping[str, str], deadline: float, at_once: int = 1
) -> None:
    """``deadline`` is on the monotonic clock. Each job gets its status, time and output."""
    waiting = deque(jobs)
    running: list[_Running] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                running.append(_Running(waiting.popleft(), environment))
            time.sleep(0.05)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                each.end()
    finally:
        for each in running:
            each.end()
