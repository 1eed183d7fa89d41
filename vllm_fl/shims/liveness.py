"""Says why the server stops when its engine core was killed, and so could not say it itself."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

from patchkit import get_logger


def monitor(original: Callable[[Any], None], self: Any) -> None:
    original(self)
    for process in self.processes:
        if process.name == self.failed_proc_name and (process.exitcode or 0) < 0:
            number = -process.exitcode
            hint = "; the kernel sends that when memory runs out" * (number == signal.SIGKILL)
            get_logger("vllm_fl").error(
                f"{process.name} (pid {process.pid}) died unexpectedly, of signal {number} "
                f"({signal.strsignal(number)}){hint}"
            )
