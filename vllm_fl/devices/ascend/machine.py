"""The driver and the toolkit on this machine, found without importing torch."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def npu_nodes() -> list[str]:
    return sorted(glob.glob("/dev/davinci[0-9]*"))


def cann_folder() -> Path | None:
    """Where CANN's ``set_env.sh`` says that the toolkit is."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and os.path.isdir(home) else None


def cann_version() -> str | None:
    folder = cann_folder()
    # The record lies in a folder that is named after the processor.
    for record in sorted(folder.glob("*-linux/ascend_*_install.info")) if folder else ():
        with suppress(OSError):
            if found := re.search(r"^version=(\S+)", record.read_text(errors="replace"), re.M):
                return found[1]
    return None
