"""A real ``vllm serve`` on loopback."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(model, *options, log, python=sys.executable, **environment):
    """Yields a client, with the ``process``. That writes to ``log``, and runs in its folder."""
    port = free_port()
    command = [Path(python).with_name("vllm"), "serve", model, *options]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | environment,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        with _client(port, lambda: process.poll() is None, lambda: log.read_text()[-8000:]) as http:
            http.process = process
            yield http
    finally:
        stop(process)


@contextmanager
def forked(model, *options, afresh=False, **environment):
    """Yields a client. Unless it starts ``afresh``, no process of the server imports vLLM again."""
    from support import engines, slow_scheduler

    port = free_port()
    arguments = ["serve", str(model), *map(str, options), "--host=127.0.0.1", f"--port={port}"]

    def main():
        os.setsid()
        os.environ.update(environment)
        if afresh:
            os.execv(
                sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments]
            )
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        sys.argv = ["vllm", *arguments]
        from vllm.entrypoints.cli.main import main

        main()

    if not afresh:
        engines.preload(model)
    process = multiprocessing.get_context("fork").Process(target=main)
    with engines.forking(), slow_scheduler.installed():
        process.start()
    try:
        with _client(port, process.is_alive, lambda: "the server did not start") as http:
            yield http
    finally:
        stop(process)


@contextmanager
def _client(port, is_alive, complaint):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http:
        while not _is_healthy(http):
            assert is_alive(), complaint()
            time.sleep(0.2)
        yield http


def stop(process):
    """End a process that leads its own session, and whatever it started."""
    process.terminate()
    with suppress(psutil.NoSuchProcess):
        survivors([psutil.Process(process.pid)])
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait() if isinstance(process, subprocess.Popen) else process.join()


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def survivors(processes, seconds=30):
    """Those that do not end by themselves. An orphan stays a zombie where no init reaps it."""

    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def _is_healthy(http):
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
