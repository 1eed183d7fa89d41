"""vLLM's norm, gate and rotary layers, calling the kernels that were chosen for them."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    LinearScalingRotaryEmbedding,
    Llama3RotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)

from vllm_fl.compat.layers import sharded_norms
from vllm_fl.ops.current import resolve


class RMSNorm(layernorm.RMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_plain = self.has_weight and self.variance_size_override is None
        self._norm = resolve("rms_norm", self.weight.dtype, size=self.hidden_size)
        self._add_norm = resolve("fused_add_rms_norm", self.weight.dtype, size=self.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight = self.weight
        if not self._is_plain or x.dtype != weight.dtype:
            return self.forward_native(x, residual)
        if residual is None:
            return self._norm(x, weight, self.variance_epsilon)
        if residual.dtype != x.dtype:
            return self.forward_native(x, residual)
        return self._add_norm(x, residual, weight, self.variance_epsilon)


class GemmaRMSNorm(layernorm.GemmaRMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._norm = resolve("gemma_rms_norm", self.weight.dtype, size=len(self.weight))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        # Gemma's residual outgrows float16, so vLLM keeps it in float32 there.
        if x.dtype != self.weight.dtype or (residual is not None and x.dtype == torch.float16):
            return self.forward_native(x, residual)
        if residual is None:
            return self._norm(x, self.weight, self.variance_epsilon)
        total = x + residual
        return self._norm(total, self.weight, self.variance_epsilon), total


def _gate_size() -> int:
    """A gate is built without a size. The model's is close enough to choose by."""
    config = get_current_vllm_config()
    model = getattr(config.model_config, "hf_text_config", None)
    size = getattr(model, "intermediate_size", None)
    return (
        max(1, size // config.parallel_config.tensor_parallel_size)
        if isinstance(size, int)
        else 8192
    )


class SiluAndMul(activation.SiluAndMul):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dtype = torch.get_default_dtype()
        self._gate = resolve("silu_and_mul", self._dtype, size=_gate_size())

    def forward(self, x: Tensor) -> Any:
        return self._gate(x) if x.dtype == self._dtype else self.forward_native(x)


class GeluAndMul(activation.GeluAndMul):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dtype = torch.get_default_dtype()
        shape = dict(size=_gate_size(), approximate=self.approximate)
        self._gate = resolve("gelu_and_mul", self._dtype, **shape)

    def forward(self, x: Tensor) -> Any:
        return self._gate(x, self.approximate) if x.dtype == self._dtype else self.forward_native(x)


class _Rotary(CustomOp):
    """For the rotary embeddings that differ only in their table of cosines and sines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shape = dict(head_size=self.head_size, rotary_dim=self.rotary_dim, neox=self.is_neox_style)
        self._rotate = resolve("rotary_embedding", self.cos_sin_cache.dtype, **shape)

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, *rest: Any, **more: Any
    ) -> Any:
        table = self.cos_sin_cache
        if (
            key is None
            or rest
            or more
            or (table.dtype, table.device) != (query.dtype, query.device)
        ):
            return self.forward_native(positions, query, key, *rest, **more)
        by_head = (positions.numel(), -1, self.head_size)
        rotated_query, rotated_key = self._rotate(
            positions.flatten(),
            query.reshape(by_head),
            key.reshape(by_head),
            table,
            self.is_neox_style,
        )
        return rotated_query.reshape(query.shape), rotated_key.reshape(key.shape)


class PlainRotary(_Rotary, RotaryEmbedding):
    pass


class Llama3Rotary(_Rotary, Llama3RotaryEmbedding):
    pass


class LinearRotary(_Rotary, LinearScalingRotaryEmbedding):
    pass


class YaRNRotary(_Rotary, YaRNScalingRotaryEmbedding):
    pass


class DeepseekRotary(_Rotary, DeepseekScalingRotaryEmbedding):
    pass


@cache
def register() -> None:
    rotaries = (PlainRotary, Llama3Rotary, LinearRotary, YaRNRotary, DeepseekRotary)
    for layer in (RMSNorm, GemmaRMSNorm, SiluAndMul, GeluAndMul, *rotaries):
        CustomOp.register_oot(layer, name=layer.__bases__[-1].__name__)


@cache
def register_for_transformers_backend() -> None:
    """vLLM substitutes a layer by its exact name, and that backend has subclasses of its own."""
    for base, theirs in sharded_norms().items():
        ours = {"RMSNorm": RMSNorm, "GemmaRMSNorm": GemmaRMSNorm}[base]
        layer = type(theirs.__name__, (theirs, ours), {})
        globals()[layer.__name__] = layer  # compiled artifacts are pickled with their classes
        CustomOp.register_oot(layer, name=theirs.__name__)
