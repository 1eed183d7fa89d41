"""Unquantized experts, through ``fused_experts``, or ``grouped_linear`` for the rarer forms."""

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

from vllm_fl import _selection, settings
from vllm_fl.compat import moe as compat
from vllm_fl.compat import unsupported
from vllm_fl.layers import gates, routed
from vllm_fl.ops import current
from vllm_fl.ops.current import resolve


class DispatchedExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def maybe_make_prepare_finalize(  # patchkit: ignore[override] Called up to 0.27.
        self, *args: Any, **kwargs: Any
    ) -> None:
        """The layer itself moves tokens between ranks, so there is nothing to prepare."""

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.moe.num_experts < self.moe.ep_size:
            feature = f"{self.moe.num_experts} experts on {self.moe.ep_size} ranks"
            advice = "Leave out --enable-expert-parallel"
            unsupported.refuse([feature], current_platform.device_name, advice)
        super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._activation = str(getattr(layer.activation, "value", layer.activation))
        self._gate = gates.of(self._activation, layer, self.moe)
        self._refuse_unsupported(layer)
        _, size, inner = layer.w2_weight.shape
        # The largest shard, so that all ranks ask for the same kernel.
        experts = -(-self.moe.num_experts // self.moe.ep_size)
        # A fused kernel would also compute the choices that other ranks hold, but a graph needs it.
        skips_choices = self.moe.use_ep and not current.get().mode.graphs
        dtype: torch.dtype = layer.w2_weight.dtype
        self._is_fused = self._gate is gates.PLAIN.get(self._activation) and not (
            self.moe.has_bias or layer.apply_router_weight_on_input or skips_choices
        )
        if self._is_fused:
            top_k = self.moe.experts_per_token
            shape = dict(experts=max(experts, top_k), size=size, inner=inner, top_k=top_k)
            self._experts = resolve("fused_experts", dtype, activation=self._activation, **shape)
        else:
            self._up, self._down = (
                resolve("grouped_linear", dtype, experts=experts, rows=rows, columns=columns)
                for _, rows, columns in (layer.w13_weight.shape, layer.w2_weight.shape)
            )

    def _refuse_unsupported(self, layer: Any) -> None:
        keeps_kernels = _selection.current().keeps_vllm_kernels  # then vLLM adapts the experts
        features = {
            f"experts with the activation {self._activation}": self._gate is None,
            "zero-computation experts": getattr(layer, "zero_expert_num", 0),
            "our experts with expert or data parallelism": (
                keeps_kernels and (self.moe.use_ep or self.moe.dp_size > 1)
            ),
            "our experts with LoRA": self.moe.is_lora_enabled and keeps_kernels,
        }
        advice = f"Set {settings.PER_OP}=fused_experts=vendor, to keep vLLM's own"
        unsupported.refuse(
            [name for name, used in features.items() if used],
            current_platform.device_name,
            advice if keeps_kernels else unsupported.OTHER_MODEL,
        )

    def forward(self, layer: Any, x: Tensor, **routing: Any) -> Any:
        weights, ids = compat.routing(layer, x, routing)
        if not self._is_fused:
            return self._step_by_step(layer, x, weights, ids)
        return self._experts(x, layer.w13_weight, layer.w2_weight, weights, ids, self._activation)

    def _step_by_step(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        def experts(rows: Tensor, ends: Tensor, order: Tensor) -> Tensor:
            assert self._gate is not None
            hidden = self._up(rows, layer.w13_weight, ends)
            if self.moe.has_bias:
                chosen = ids.flatten().index_select(0, order).clamp(min=0)
                hidden += layer.w13_bias.index_select(0, chosen)
            output: Tensor = self._down(self._gate(hidden), layer.w2_weight, ends)
            if self.moe.has_bias:  # vLLM loads it into one rank only
                output += layer.w2_bias.index_select(0, chosen)
            return output

        count = len(layer.w2_weight)
        return routed.through(experts, layer, x, weights, ids, count, self.moe.use_ep)


@cache
def register() -> None:
    CustomOp.register_oot(DispatchedExperts, name=UnquantizedFusedMoEMethod.__name__)
