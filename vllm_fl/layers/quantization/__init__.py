"""Quantized linear layers and experts. Importing this loads none of vLLM's layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_fl.support.model_config import MODELSLIM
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


def check_format(original: Callable[[ModelConfig], None], self: ModelConfig) -> None:
    """Hook for ``_verify_quantization``: reads what ``quantization_config`` leaves out."""
    from vllm.model_executor.layers.quantization import (
        QUANTIZATION_METHODS,
        register_quantization_config,
    )

    from vllm_fl.layers.quantization import config, modelslim, schemes

    configs = self.hf_config, self.hf_text_config
    for name in {getattr(each, "expert_dtype", None) for each in configs} - {None, "fp8"}:
        config.refuse(f"FP8 with experts in {name}")
    try:
        described = modelslim.describe(self)
    except schemes.UnsupportedSchemeError as lack:
        config.refuse(str(lack))
    if described:
        self.hf_config.quantization_config = described
        if derived := getattr(self, "model_arch_config", None):
            derived.quantization_config = described
        if MODELSLIM not in QUANTIZATION_METHODS:
            register_quantization_config(MODELSLIM)(config.CheckpointConfig)
    stated = getattr(self.hf_config, "quantization_config", None) or {}
    if str(stated.get("quant_method")).endswith("mxfp4"):
        if self.hf_config.model_type != "gpt_oss":
            config.refuse("MXFP4 in another model than gpt-oss")
        if "gpt_oss_mxfp4" in QUANTIZATION_METHODS:  # there, mxfp4 may mean online quantization
            stated["quant_method"] = "gpt_oss_mxfp4"
            self.quantization = None if self.quantization == "mxfp4" else self.quantization
    original(self)


def refuse_online(model: ModelConfig) -> None:
    """Refuse online quantization, which needs vLLM's kernels."""
    if model.quantization and setting(model, "quantization_config", ">=0.20") is not None:
        from vllm_fl.layers.quantization import config

        config.refuse_flag()


def weight_reader(layer: Any) -> Callable[[], Tensor]:
    """Return a function that gives a linear layer's plain weight, dequantized if need be."""
    reader = getattr(layer.quant_method, "weight_reader", None)
    return reader(layer) if reader else lambda: layer.weight
