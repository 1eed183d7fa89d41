"""Quantized linear layers and experts."""

from __future__ import annotations

from typing import Any

from vllm_fl.compat import unsupported
from vllm_fl.device import Device


def check_config(vllm_config: Any, device: Device) -> None:
    if method := vllm_config.model_config.quantization:
        advice = "Take an unquantized checkpoint, and leave out --quantization"
        unsupported.refuse([f"quantization ({method})"], device.type, advice)


def register() -> None:
    pass
