"""Unquantized experts, through the ``fused_experts`` operator."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import current_platform

from vllm_fl.compat import moe as compat
from vllm_fl.compat import unsupported
from vllm_fl.ops.current import resolve

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class DispatchedExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def maybe_make_prepare_finalize(  # patchkit: ignore[override] Called up to 0.27.
        self, *args: Any, **kwargs: Any
    ) -> None:
        """Tokens never move between ranks, so there is nothing to prepare."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self._activation = str(getattr(layer.activation, "value", layer.activation))
        unsupported.refuse(self._unsupported(layer), current_platform.device_name)
        experts, size, inner = layer.w2_weight.shape
        shape = dict(experts=experts, size=size, inner=inner, top_k=self.moe.experts_per_token)
        dtype: torch.dtype = layer.w2_weight.dtype
        self._experts = resolve("fused_experts", dtype, activation=self._activation, **shape)

    def _unsupported(self, layer: Any) -> list[str]:
        gated = self.moe.is_act_and_mul and self._activation in _ACTIVATIONS
        limits = [getattr(layer, f"swiglu_{name}", None) for name in ("limit", "alpha", "beta")]
        features = {
            f"experts with the activation {self._activation}": not gated,
            "experts with biases": self.moe.has_bias,
            "experts with a clamped or scaled SwiGLU": any(x is not None for x in limits),
            "experts that weigh their input": layer.apply_router_weight_on_input,
            "zero-computation experts": getattr(layer, "zero_expert_num", 0),
            "our experts with expert or data parallelism": self.moe.use_ep or self.moe.dp_size > 1,
            "our experts with LoRA": self.moe.is_lora_enabled,
        }
        return [name for name, used in features.items() if used]

    def forward(self, layer: Any, x: Tensor, **routing: Any) -> Any:
        weights, ids = compat.routing(layer, x, routing)
        return self._experts(x, layer.w13_weight, layer.w2_weight, weights, ids, self._activation)


@cache
def register() -> None:
    CustomOp.register_oot(DispatchedExperts, name=UnquantizedFusedMoEMethod.__name__)
