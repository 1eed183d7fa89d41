"""Gives a command the device that a worker would get."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_fl import _selection, settings
from vllm_fl._errors import SetupError

if TYPE_CHECKING:
    from vllm_fl.device import Device


def current_device() -> Device:
    settings.LOG_TO_STDERR.apply()
    try:
        from vllm.platforms import current_platform
    except ImportError as error:
        raise SetupError(f"this needs vLLM and torch, which cannot be imported: {error}") from None
    device: Device | None = getattr(type(current_platform), "fl_device", None)
    if device is None:
        raise SetupError(f"vllm-fl is not the active platform: {_selection.current().reason}")
    return device
