"""Out-of-tree ``CustomOp`` layers for vLLM's norms, gates and rotary embeddings.

They call the kernels that the dispatcher chose. An input that those do not take goes to vLLM's own
``forward``. So does every input, if this release has changed what the layer computes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cache, partial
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

from vllm_fl import _selection
from vllm_fl._log import warning_once
from vllm_fl.compat.layers import sharded_norms
from vllm_fl.ops.backends import reference
from vllm_fl.ops.manager import resolve

_Normed = Tensor | tuple[Tensor, Tensor]
"""With a residual, the pair of the norm and the new residual."""


def _as_dtype_of(x: Tensor, normed: _Normed) -> _Normed:
    """Cast the norm back to the input's dtype, as vLLM's kernels do.

    The residual stays as it is.
    """
    if isinstance(normed, Tensor):
        return normed.to(x.dtype)
    return normed[0].to(x.dtype), normed[1]


def _sample(*shape: int) -> Tensor:
    """Return fixed rows of very different magnitudes, without touching the random seed."""
    place = None if _selection.current().keeps_vllm_kernels else "cpu"
    values = torch.arange(1, math.prod(shape) + 1, dtype=torch.float32, device=place).square().sin()
    magnitudes = values.new_tensor([1, 0.001, 30, 1000][: shape[0]])
    return (values.view(shape[0], -1) * magnitudes[:, None]).view(shape)


def _computes(
    ours: type[Any], layer: Any, operator: Callable[..., Any], *inputs: Tensor, **state: Tensor
) -> bool:
    """Whether vLLM's base class of ``ours`` gives the same result as ``operator``.

    ``state`` stands in for the layer's weights, which are not loaded yet.
    """
    stand_in = copy.copy(layer)
    vars(stand_in).update(state, _parameters={}, _buffers={})
    stand_in._forward_method = stand_in.forward_native
    try:
        with torch.device(inputs[0].device):
            theirs = super(ours, stand_in).forward(*(each.clone() for each in inputs))
        torch.testing.assert_close(theirs, operator(*inputs), rtol=1e-4, atol=1e-3)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        warning_once(
            f"vLLM's {type(layer).__name__} no longer computes what our operator does ({cause}), "
            "so vLLM's own code runs, which may be slower"
        )
        return False
    return True


def _is_norm(ours: type[Any], layer: Any, norm: Callable[[Tensor, Tensor, float], Tensor]) -> bool:
    x, (weight,) = _sample(4, len(layer.weight)), _sample(1, len(layer.weight)).flip(1)

    def operator(x: Tensor, residual: Tensor | None = None) -> _Normed:
        total = x if residual is None else x + residual
        normed = norm(total, weight, layer.variance_epsilon)
        return normed if residual is None else (normed, total)

    cases = ([x], [x, x.flip(1)])
    return all(_computes(ours, layer, operator, *inputs, weight=weight) for inputs in cases)


class RMSNorm(layernorm.RMSNorm):
    """vLLM's ``RMSNorm``, through ``rms_norm`` and ``fused_add_rms_norm``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_plain = (
            self.has_weight
            and self.variance_size_override is None
            and _is_norm(RMSNorm, self, reference.rms_norm)
        )
        self._norm = resolve("rms_norm", self.weight.dtype, size=self.hidden_size)
        self._add_norm = resolve("fused_add_rms_norm", self.weight.dtype, size=self.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> _Normed:
        weight = self.weight
        mixed = x.dtype != weight.dtype or (residual is not None and residual.dtype != x.dtype)
        if mixed or not self._is_plain:
            return _as_dtype_of(x, super().forward(x, residual))
        if residual is None:
            return self._norm(x, weight, self.variance_epsilon)
        return self._add_norm(x, residual, weight, self.variance_epsilon)


class GemmaRMSNorm(layernorm.GemmaRMSNorm):
    """vLLM's ``GemmaRMSNorm``, through ``gemma_rms_norm``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._norm = resolve("gemma_rms_norm", self.weight.dtype, size=len(self.weight))
        self._is_plain = _is_norm(GemmaRMSNorm, self, reference.gemma_rms_norm)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> _Normed:
        # Gemma's residual outgrows float16, so vLLM keeps it in float32 there.
        wider = residual is not None and (x.dtype == torch.float16 or residual.dtype != x.dtype)
        if wider or x.dtype != self.weight.dtype or not self._is_plain:
            return _as_dtype_of(x, super().forward(x, residual))
        if residual is None:
            return self._norm(x, self.weight, self.variance_epsilon)
        total = x + residual
        return self._norm(total, self.weight, self.variance_epsilon), total


def _gate_size() -> int:
    """Estimate a gate's size from the model's config, since the layer is built without one."""
    config = get_current_vllm_config()
    model = getattr(config.model_config, "hf_text_config", None)
    size = getattr(model, "intermediate_size", None)
    return (
        max(1, size // config.parallel_config.tensor_parallel_size)
        if isinstance(size, int)
        else 8192
    )


class SiluAndMul(activation.SiluAndMul):
    """vLLM's ``SiluAndMul``, through ``silu_and_mul``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dtype = torch.get_default_dtype()
        self._gate = resolve("silu_and_mul", self._dtype, size=_gate_size())
        self._is_plain = _computes(SiluAndMul, self, reference.silu_and_mul, _sample(4, 64))

    def forward(self, x: Tensor) -> Tensor:
        return self._gate(x) if self._is_plain and x.dtype == self._dtype else super().forward(x)


class GeluAndMul(activation.GeluAndMul):
    """vLLM's ``GeluAndMul``, through ``gelu_and_mul``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dtype = torch.get_default_dtype()
        shape = dict(size=_gate_size(), approximate=self.approximate)
        self._gate = resolve("gelu_and_mul", self._dtype, **shape)
        operator = partial(reference.gelu_and_mul, approximate=self.approximate)
        self._is_plain = _computes(GeluAndMul, self, operator, _sample(4, 64))

    def forward(self, x: Tensor) -> Tensor:
        fits = self._is_plain and x.dtype == self._dtype
        return self._gate(x, self.approximate) if fits else super().forward(x)


class _Rotary(CustomOp):
    """A mixin for the rotary embeddings that differ only in their table of cosines and sines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shape = dict(head_size=self.head_size, rotary_dim=self.rotary_dim, neox=self.is_neox_style)
        self._rotate = resolve("rotary_embedding", self.dtype, **shape)
        heads, table = _sample(4, 2, self.head_size), _sample(1, 4 * self.rotary_dim).view(4, -1)
        operator = partial(reference.rotary_embedding, cos_sin=table, neox=self.is_neox_style)
        inputs = (torch.arange(4, device=table.device).flip(0), heads, heads.flip(2))
        self._is_plain = _computes(_Rotary, self, operator, *inputs, cos_sin_cache=table)

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, *rest: Any, **more: Any
    ) -> tuple[Tensor, Tensor | None]:
        table = self.cos_sin_cache
        fits = table.dtype == query.dtype == self.dtype and table.device == query.device
        if key is None or rest or more or not (fits and self._is_plain):
            # For FlashInfer, vLLM keeps the table in float32. In torch, that widens the results.
            rotated_query, rotated_key = super().forward(positions, query, key, *rest, **more)
            return rotated_query.to(query.dtype), None if key is None else rotated_key.to(key.dtype)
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
    """vLLM's ``RotaryEmbedding``, through ``rotary_embedding``."""


class Llama3Rotary(_Rotary, Llama3RotaryEmbedding):
    """The same with Llama 3's scaling."""


class LinearRotary(_Rotary, LinearScalingRotaryEmbedding):
    """The same with linear scaling."""


class YaRNRotary(_Rotary, YaRNScalingRotaryEmbedding):
    """The same with YaRN."""


class DeepseekRotary(_Rotary, DeepseekScalingRotaryEmbedding):
    """The same with DeepSeek's YaRN."""


@cache
def register() -> None:
    """Register these layers with ``CustomOp``."""
    rotaries = (PlainRotary, Llama3Rotary, LinearRotary, YaRNRotary, DeepseekRotary)
    for layer in (RMSNorm, GemmaRMSNorm, SiluAndMul, GeluAndMul, *rotaries):
        CustomOp.register_oot(layer, name=layer.__bases__[-1].__name__)


@cache
def register_for_transformers_backend() -> None:
    """Register ours for the Transformers backend's norm subclasses. vLLM matches exact names."""
    for base, theirs in sharded_norms().items():
        ours = {"RMSNorm": RMSNorm, "GemmaRMSNorm": GemmaRMSNorm}[base]
        layer = type(theirs.__name__, (theirs, ours), {})
        globals()[layer.__name__] = layer  # compiled artifacts are pickled with their classes
        CustomOp.register_oot(layer, name=theirs.__name__)
