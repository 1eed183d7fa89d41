"""Weight transfer's exceptions and time limit."""

from __future__ import annotations

import math
import os

from vllm_fl.settings import TRANSFER_TIMEOUT

DEFAULT_TIMEOUT = 120.0

TRAINER_REMEDY = (
    "install vllm-fl where the trainer runs (on a CUDA machine also set VLLM_FL_PLATFORM=cpu "
    "there), or send with vllm_fl.weight_transfer's senders"
)
ENGINE_REMEDY = (
    "run the engine on vllm-fl, on Ascend or the CPU; or, for an engine on CUDA, use vLLM's own "
    "trainer calls with VLLM_FL_PLATFORM=off"
)
BYPASS_REMEDY = (
    "vllm-fl takes weights only through vLLM's own update_weights call or route, where it checks "
    "them and holds requests; send them there, and not through a worker extension"
)


class WeightTransferError(RuntimeError):
    """A weight update was refused, or broke off."""


class Disconnected(WeightTransferError):
    """The two sides are out of step, and must connect again."""


class ProtocolMismatchError(Disconnected):
    """The other side speaks another protocol."""


def time_limit(given: object = None) -> float:
    """Return the seconds that one side waits for the other: ``given``, or the environment's."""
    origin, value = "timeout", given
    if given is None:
        origin, value = TRANSFER_TIMEOUT, os.environ.get(TRANSFER_TIMEOUT) or DEFAULT_TIMEOUT
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise WeightTransferError(f"{origin} must be a positive number of seconds, not {value!r}")
    return seconds


def within(seconds: float) -> str:
    """Return a phrase that names a time limit and the variable which sets it."""
    return f"within {seconds:g} s ({TRANSFER_TIMEOUT} sets the limit)"


def describe(error: BaseException) -> str:
    """Return an exception as a message."""
    if isinstance(error, WeightTransferError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
