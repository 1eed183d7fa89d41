"""The families of Ascend chips, and this machine's chip and toolkit.

Importing this loads no torch.
"""

from __future__ import annotations

import glob
import importlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from patchkit import env_list
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.settings import ASCEND_CHIP


@dataclass(frozen=True)
class Chip:
    """A family of Ascend chips, with what it supports."""

    family: str
    names: str
    """A regular expression for the start of the driver's name for the chip."""

    soc_versions: range
    bfloat16: bool = True
    every_collective: bool = True
    """Whether HCCL has broadcast, and all-reduce on int64."""

    atb: bool = True
    """Whether the ``_npu_*`` operators of the ATB library run on it."""

    index_fill: bool = True

    cache_share: float = 1.0
    """The fraction of the memory that profiling leaves free which goes to the KV cache."""

    fractal: bool = False
    """Whether weights, masks and the KV cache are kept in the FRACTAL_NZ format."""

    def page_sizes(self, head_size: int) -> tuple[int, ...]:
        """The block sizes that its attention operators take, the preferred one first."""
        if not self.fractal:
            return (128,)
        return (64,) if 128 < head_size <= 256 else (128, 64)

    def page_size(self, head_size: int, block_size: int) -> int | None:
        """The page size that divides vLLM's block size, which grows to hold a Mamba state."""
        return next((size for size in self.page_sizes(head_size) if block_size % size == 0), None)


# The 310P's attention takes workspace that vLLM's profiling run, which has no cache, never sees.
_LACKING: dict[str, Any] = dict(
    bfloat16=False, every_collective=False, index_fill=False, cache_share=0.5
)
P310 = Chip("310P", "Ascend310P", range(200, 206), fractal=True, **_LACKING)
A2 = Chip("A2", r"Ascend910B\d", range(220, 226))  # the 910B without a digit is an older chip
A3 = Chip("A3", "Ascend910_93", range(250, 257))
A5 = Chip("A5", "Ascend950|Ascend910_95", range(260, 261), atb=False)
CAREFUL = Chip("careful", "", range(0), atb=False, **_LACKING)
KNOWN = (P310, A2, A3, A5)


def by_name(name: str) -> Chip | None:
    """Return the chip family for the driver's name of a chip, or ``None``."""
    return next((chip for chip in KNOWN if re.match(chip.names, name, re.IGNORECASE)), None)


def npu() -> Any:
    """Return ``torch.npu``. Raises ``SetupError`` if torch_npu cannot be imported."""
    try:
        return importlib.import_module("torch_npu").npu
    except (ImportError, OSError, RuntimeError) as error:
        raise SetupError(
            f"torch_npu cannot be imported ({error}); `vllm-fl doctor` names the remedy."
        ) from error


def soc_name() -> str:
    """Return the driver's name for the first NPU. Raises ``SetupError`` if there is none."""
    if not npu().device_count():
        raise SetupError(
            "torch_npu finds no NPU: check ASCEND_RT_VISIBLE_DEVICES, whose numbers must ascend, "
            "and run `vllm-fl doctor`."
        )
    return str(npu().get_device_name(0))


@cache
def current() -> Chip:
    """Return this machine's chip family, or the one that ``VLLM_FL_ASCEND_CHIP`` names."""
    if asked := ",".join(env_list(ASCEND_CHIP)):
        chips = {chip.family: chip for chip in (*KNOWN, CAREFUL)}
        for family, chip in chips.items():
            if family.lower() == asked.lower():
                return chip
        raise SetupError(f"{ASCEND_CHIP}={asked!r} is none of {', '.join(chips)}.")
    name = soc_name()
    if named := by_name(name):
        return named
    # The SoC number is the last resort: asking for it starts the runtime, which rules out forking.
    number = npu().get_soc_version()
    for chip in KNOWN:
        if number in chip.soc_versions:
            return chip
    warning_once(
        f"the NPU {name} (SoC version {number}) is unknown, so it gets the careful profile: "
        f"float16, torch's own operators and emulated collectives; {ASCEND_CHIP} chooses another"
    )
    return CAREFUL


def has_cann(*release: int) -> bool:
    """Whether the CANN that torch_npu has loaded is at least this release."""
    return tuple(map(int, re.findall(r"\d+", npu().utils.get_cann_version()))) >= release


VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"


def npu_nodes() -> list[str]:
    """Return the NPUs' device files."""
    return sorted(glob.glob("/dev/davinci[0-9]*"))


def cann_folder() -> Path | None:
    """Return CANN's folder, as its ``set_env.sh`` exports it."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and os.path.isdir(home) else None


def cann_version() -> str | None:
    """Return the installed CANN's version, or ``None``."""
    folder = cann_folder()
    # The record lies in a folder that is named after the processor.
    for record in sorted(folder.glob("*-linux/ascend_*_install.info")) if folder else ():
        with suppress(OSError):
            if found := re.search(r"^version=(\S+)", record.read_text(errors="replace"), re.M):
                return found[1]
    return None
