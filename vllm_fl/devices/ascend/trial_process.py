"""Runs kernel trials in a child process, since an operator that fails may end its process."""

from __future__ import annotations

import atexit
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import torch

from vllm_fl.devices.ascend import chips
from vllm_fl.ops.trial import Trial, TrialResult

_TIMEOUT = 300.0


class TrialProcess:
    """The trial process.

    It starts at the first trial, and serves until one fails or it is closed.
    """

    def __init__(self, timeout: float = _TIMEOUT) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._has_rotary_table = False

    def run(self, trial: Trial) -> TrialResult:
        spec = dict(trial.spec.shape).get("of", trial.spec)  # a graph's trial names its kernel's
        rotary = spec.op == "rotary_embedding" and trial.module.startswith(str(__package__))
        if rotary and self._has_rotary_table:  # the ATB operator keeps the first one for good
            self.close()
        self._has_rotary_table |= rotary
        started = self._process is not None
        try:
            if not started:
                self._start(trial.device)
                started = True
            self._pipe.send(trial)
            result = self._receive()
        except TimeoutError:
            result = TrialResult(f"gave no answer in {self._timeout:g} s", lasting=False)
        except (EOFError, OSError):
            result = self._describe_exit(started)
        if result.problem:
            self.close()  # the device's state is not to be trusted after an error
        return result

    def close(self) -> None:
        if self._process is None:
            return
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(min(self._timeout, 20))
        self._process.kill()
        self._process.wait()
        self._log.close()
        self._process, self._has_rotary_table = None, False
        atexit.unregister(self.close)

    def _start(self, device: str) -> None:
        index = torch.device(device).index
        index = chips.npu().current_device() if index is None else index
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # The child gets our sys.path, so the working folder is on it only if it is on ours.
        code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as child; "
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"{code}child.serve({theirs.fileno()}, {index})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        atexit.register(self.close)
        self._receive()

    def _receive(self) -> TrialResult:
        if not self._pipe.poll(self._timeout):
            raise TimeoutError
        result: TrialResult = self._pipe.recv()
        return result

    def _describe_exit(self, started: bool) -> TrialResult:
        if self._process is None:
            return TrialResult(
                "could not be tried, since no process could be started", lasting=False
            )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        status = self._process.returncode
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        named = [line for line in lines if re.search(r"Operation \w+ failed|aclnn\w+ failed", line)]
        cause = (named or lines or [f"exit status {status}"])[-1].strip()[:300]
        if not started:
            return TrialResult(
                f"could not be tried, since the child did not start: {cause}", None, False
            )
        # A kill came from outside, most likely for want of memory.
        return TrialResult(f"ended its process: {cause}", lasting=status != -signal.SIGKILL)


def serve(descriptor: int, index: int) -> None:
    """The child's main loop: run each trial that arrives on the pipe, and send back its result."""
    pipe = Connection(descriptor)
    activate(index)
    pipe.send(TrialResult())
    with suppress(EOFError, ConnectionError):
        while True:
            trial = pipe.recv()
            result = trial()
            if result.problem is None:
                chips.npu().synchronize()  # a late failure must not be laid on the next trial
            pipe.send(result)


def activate(index: int) -> None:
    """Bind a worker or its trial process to an NPU, and configure torch_npu alike in both."""
    npu = chips.npu()
    npu.set_device(index)
    npu.set_compile_mode(jit_compile=False)  # or some chips compile an operator for each new shape
    if chips.current().fractal:
        npu.config.allow_internal_format = True
