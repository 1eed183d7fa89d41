"""Quantized linear layers and experts. Importing this loads none of vLLM's layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_fl.compat import unsupported
from vllm_fl.device import Device

if TYPE_CHECKING:
    from torch import Tensor


def config_class(original: Callable[[str], type], quantization: str) -> type:
    """For every method: those that we lack, it refuses."""
    from vllm_fl.layers.quantized.config import CheckpointConfig

    return CheckpointConfig


def check_config(vllm_config: Any, device: Device) -> None:
    if not (method := vllm_config.model_config.quantization):
        return
    from vllm_fl.layers.quantized import config

    if getattr(vllm_config.model_config, "quantization_config", None) is not None:
        config.refuse_flag()
    if not isinstance(vllm_config.quant_config, config.CheckpointConfig | None):
        feature = f"quantization ({method}) without the patch quantization.methods"
        unsupported.refuse([feature], device.type, "`patchkit list` says why it is not applied")


def weight_reader(layer: Any) -> Callable[[], Tensor]:
    """Gives a linear layer's plain weight at each call, for an owner that multiplies by itself."""
    reader = getattr(layer.quant_method, "weight_reader", None)
    return reader(layer) if reader else lambda: layer.weight
