"""Quantized linear layers and experts. Importing this loads none of vLLM's layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_fl.support.releases import setting

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import ModelConfig


def config_class(original: Callable[[str], type], quantization: str) -> type:
    """Hook for ``get_quantization_config``: returns our ``QuantizationConfig`` for any method.

    That class raises for the unsupported ones.
    """
    from vllm_fl.layers.quantization.config import CheckpointConfig

    return CheckpointConfig


def refuse_online(model: ModelConfig) -> None:
    """Refuse online quantization, which needs vLLM's kernels."""
    if model.quantization and setting(model, "quantization_config", ">=0.20") is not None:
        from vllm_fl.layers.quantization import config

        config.refuse_flag()


def weight_reader(layer: Any) -> Callable[[], Tensor]:
    """Return a function that gives a linear layer's plain weight, dequantized if need be."""
    reader = getattr(layer.quant_method, "weight_reader", None)
    return reader(layer) if reader else lambda: layer.weight
