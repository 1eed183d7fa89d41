"""The families of Ascend chips, and which one this machine has. Importing this loads no torch."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from patchkit import env_list
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.settings import ASCEND_CHIP


@dataclass(frozen=True)
class Chip:
    family: str
    names: str
    """Matches the start of the driver's name for it."""

    soc_versions: range
    bfloat16: bool = True
    every_collective: bool = True
    """Whether HCCL has broadcast, and all-reduce on int64."""

    atb: bool = True
    """Whether the ``_npu_*`` operators of the ATB library run on it."""

    index_fill: bool = True

    cache_share: float = 1.0
    """How much of the memory that profiling leaves free goes to the KV cache."""

    fractal: bool = False
    """Whether weights, masks and the KV cache are kept in the FRACTAL_NZ format."""

    def page_sizes(self, head_size: int) -> tuple[int, ...]:
        """The blocks that its attention operators are given, the preferred one first."""
        if not self.fractal:
            return (128,)
        return (64,) if 128 < head_size <= 256 else (128, 64)

    def page_size(self, head_size: int, block_size: int) -> int | None:
        """A block of vLLM's is one page or several: it grows to hold a recurrent layer's state."""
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
    return next((chip for chip in KNOWN if re.match(chip.names, name, re.IGNORECASE)), None)


def npu() -> Any:
    """``torch.npu``"""
    try:
        return importlib.import_module("torch_npu").npu
    except (ImportError, OSError, RuntimeError) as error:
        raise SetupError(
            f"torch_npu cannot be imported ({error}); `vllm-fl doctor` names the remedy."
        ) from error


def soc_name() -> str:
    if not npu().device_count():
        raise SetupError(
            "torch_npu finds no NPU: check ASCEND_RT_VISIBLE_DEVICES, whose numbers must ascend, "
            "and run `vllm-fl doctor`."
        )
    return str(npu().get_device_name(0))


@cache
def current() -> Chip:
    if asked := ",".join(env_list(ASCEND_CHIP)):
        chips = {chip.family: chip for chip in (*KNOWN, CAREFUL)}
        for family, chip in chips.items():
            if family.lower() == asked.lower():
                return chip
        raise SetupError(f"{ASCEND_CHIP}={asked!r} is none of {', '.join(chips)}.")
    name = soc_name()
    if named := by_name(name):
        return named
    # Only now, because asking for the number starts the runtime, which rules out forking.
    number = npu().get_soc_version()
    for chip in KNOWN:
        if number in chip.soc_versions:
            return chip
    warning_once(
        f"the NPU {name} (SoC version {number}) is unknown, so it gets the careful profile: "
        f"float16, torch's own operators and emulated collectives; {ASCEND_CHIP} chooses another"
    )
    return CAREFUL
