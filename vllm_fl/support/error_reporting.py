"""Reports a refusal or an engine's death in the last line of output and in the exit status."""

from __future__ import annotations

import os
import signal
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchkit import RequiredPatchError, get_logger
from vllm_fl import _patching, settings
from vllm_fl._errors import SetupError, UnsupportedFeatureError
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs


def find(error: BaseException) -> Exception | None:
    """Return our refusal among an exception and its causes, or ``None``."""
    for cause in _causes(error):
        if isinstance(cause, RequiredPatchError | SetupError | UnsupportedFeatureError):
            return cause
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, ValueError) and hasattr(error, "errors"):  # pydantic's
        yield from filter(None, (each.get("ctx", {}).get("error") for each in error.errors()))
    if earlier := error.__cause__ or error.__context__:
        yield from _causes(earlier)


def leave_for_front_end(error: BaseException) -> None:
    """Write a worker's refusal to the file that the front end reads after a failed start."""
    if (refusal := find(error)) and (path := os.environ.get(settings.REFUSAL_FILE)):
        with suppress(OSError), open(path, "r+") as file:  # it may be on another machine
            print(refusal, file=file)


def check_arguments(
    original: Callable[..., VllmConfig], self: EngineArgs, *args: Any, **kwargs: Any
) -> VllmConfig:
    """Hook for ``create_engine_config``: refuses unsupported options by name, with a remedy.

    vLLM would reject some of them first, without one.
    """
    from vllm.platforms import current_platform

    unsupported.check_arguments(self, current_platform.device_name)
    if self.enable_sleep_mode:
        _patching.apply("global")  # the variables may have changed since vLLM loaded its plugins
        _patching.require("sleep mode")
    try:
        return original(self, *args, **kwargs)
    except ValueError as error:  # pydantic would bury a refusal in a report of its own
        if (refusal := find(error)) and refusal is not error:
            raise refusal from None
        raise


def start_engine(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Hook for ``MPClient.__init__``: a failed start raises with the worker's refusal."""
    with _collecting_refusals():
        original(*args, **kwargs)


def serve(original: Callable[[Any], None], args: Any) -> None:
    """Hook for ``vllm serve``: ends with a refusal as the last line, without a traceback."""
    try:
        with _collecting_refusals():  # with several API servers, this process starts the engines
            original(args)
    except Exception as error:
        if refusal := find(error):
            raise SystemExit(str(refusal)) from None
        raise
    if args.headless and "death" in seen:
        raise SystemExit(DIED)


@contextmanager
def _collecting_refusals() -> Iterator[None]:
    """Collect workers' refusals through a file. vLLM reports only that a process has ended."""
    with tempfile.NamedTemporaryFile(prefix="vllm-fl-refusal-") as file:
        os.environ[settings.REFUSAL_FILE] = file.name
        try:
            yield
        except Exception as error:
            if refusal := Path(file.name).read_text().partition("\n")[0]:
                message = f"Engine core initialization failed: {refusal}"
                cause = UnsupportedFeatureError(refusal)
                cause.__cause__ = error
                raise RuntimeError(message) from cause
            raise
        finally:
            os.environ.pop(settings.REFUSAL_FILE, None)


DIED = "vLLM has stopped because its engine has died."

seen: set[str] = set()
"""What has happened in this process: a ``"signal"`` to stop, or an engine's ``"death"``."""


def on_signal(original: Callable[..., None], number: int, handler: Callable[[], None]) -> None:
    """Hook for ``loop.add_signal_handler``: notes that the server was asked to stop."""

    def note() -> None:
        seen.add("signal")
        handler()

    original(number, note)


async def serve_http(
    original: Callable[..., Any], app: Any, *args: Any, **kwargs: Any
) -> Awaitable[None]:
    """Hook for ``serve_http``: makes the server exit with a failure if its engine has died."""
    shutdown: Awaitable[None] = await original(app, *args, **kwargs)
    was_asked = "signal" in seen or getattr(app.state, "draining", False)
    if was_asked or not getattr(app.state.engine_client, "errored", False):
        return shutdown

    async def fail() -> None:
        await shutdown
        raise SystemExit(DIED)

    return fail()


def monitor(original: Callable[[Any], None], self: Any) -> None:
    """Hook for the engine liveness monitor: logs the signal that killed an engine core."""
    original(self)
    if self.failed_proc_name:
        seen.add("death")
    for process in self.processes:
        if process.name == self.failed_proc_name and (process.exitcode or 0) < 0:
            number = -process.exitcode
            hint = "; the kernel sends that when memory runs out" * (number == signal.SIGKILL)
            get_logger("vllm_fl").error(
                f"{process.name} (pid {process.pid}) died unexpectedly, of signal {number} "
                f"({signal.strsignal(number)}){hint}"
            )
