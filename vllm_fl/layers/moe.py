"""MoE experts: their activations, the dispatch of tokens to them, and the unquantized method."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import current_platform

from vllm_fl import _selection, settings
from vllm_fl.compat import layers as compat
from vllm_fl.ops.backends import reference
from vllm_fl.ops.backends.reference import Experts
from vllm_fl.ops.manager import current, resolve
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

Gate = Callable[[Tensor], Tensor]

FUSED_ACTIVATIONS: dict[str, Gate] = {
    name: partial(reference.activate, activation=name) for name in ("silu", "gelu", "gelu_tanh")
}
"""The expert activations that ``fused_experts`` takes."""

_UNGATED: dict[str, Gate] = {
    "silu_no_mul": F.silu,
    "gelu_no_mul": F.gelu,
    "gelu_tanh_no_mul": partial(F.gelu, approximate="tanh"),
    "relu2_no_mul": lambda x: F.relu(x).square(),
}


def activation_function(name: str, layer: Any, moe: FusedMoEConfig) -> Gate | None:
    """Return the experts' activation function by vLLM's name, or ``None`` if it is unknown."""

    def setting(key: str, default: Any) -> Any:
        values = (getattr(holder, f"swiglu_{key}", None) for holder in (layer, moe))
        return next((value for value in values if value is not None), default)

    limit = setting("limit", None)
    if not moe.is_act_and_mul:
        return _UNGATED.get(name)
    if name == "swigluoai":  # gpt-oss, whose gates and values alternate
        return lambda x: _clamped((x[:, ::2], x[:, 1::2]), 7.0, 1.702, 1.0)
    if name == "swigluoai_uninterleave":
        alpha, beta = setting("alpha", 1.0), setting("beta", 0.0)
        return lambda x: _clamped(x.chunk(2, dim=-1), limit, alpha, beta)
    if name == "silu" and limit is not None:
        return lambda x: _clamped(x.chunk(2, dim=-1), limit, 1.0, 0.0)
    if name == "swiglustep":
        return partial(_clamped_after, limit=setting("limit", 7.0))
    return FUSED_ACTIVATIONS.get(name)


def _clamped(halves: tuple[Tensor, ...], limit: float, alpha: float, beta: float) -> Tensor:
    gate, up = halves[0].clamp(max=limit), halves[1].clamp(-limit, limit)
    return gate * (gate * alpha).sigmoid() * (up + beta)


def _clamped_after(x: Tensor, limit: float) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


class SortedExperts:
    """A MoE layer as separate operators: ``moe_dispatch``, two grouped matmuls, and a gate."""

    def __init__(
        self, layer: Any, moe: FusedMoEConfig, gate: Gate, inner: int, dtype: torch.dtype
    ) -> None:
        self._moe, self._gate = moe, gate
        if gate is FUSED_ACTIVATIONS["silu"]:
            self._gate = resolve("silu_and_mul", dtype, size=inner)
        self._weighs_inputs = layer.apply_router_weight_on_input
        top_k = moe.experts_per_token
        shape = dict(size=moe.hidden_dim, experts=max(most_experts(moe), top_k), top_k=top_k)
        self._dispatch = resolve("moe_dispatch", dtype, **shape)

    def __call__(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, up: Experts, down: Experts
    ) -> Tensor:
        """``up`` and ``down`` are the matmuls. Experts on other ranks have the id -1."""
        moe, count = self._moe, self._moe.num_local_experts

        def experts(rows: Tensor, ends: Tensor) -> Tensor:
            ends = ends[:count]
            hidden = up(rows, ends)
            if moe.has_bias:
                chosen = reference.expert_of_rows(rows, ends)
                hidden += layer.w13_bias.index_select(0, chosen)
            output = down(self._gate(hidden), ends)
            if moe.has_bias:  # vLLM loads w2_bias on one rank only
                output += layer.w2_bias.index_select(0, chosen)
            if moe.use_ep:
                output.masked_fill_(
                    torch.arange(len(rows), device=x.device)[:, None] >= ends[-1], 0
                )
            return output

        if moe.use_ep:  # their rows go behind the last local expert's, where no matmul runs them
            ids = ids.masked_fill(ids < 0, count)
        tokens, top_k = ids.shape
        if self._weighs_inputs:
            x = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
            weights, ids = torch.ones_like(weights).view(-1, 1), ids.reshape(-1, 1)
        y: Tensor = self._dispatch(x, weights, ids, count + moe.use_ep, experts)
        return y if len(y) == tokens else y.view(tokens, top_k, -1).sum(dim=1)


def most_experts(moe: FusedMoEConfig) -> int:
    """Return the most experts that a rank has, so that all ranks ask for the same kernel."""
    return int(-(-moe.num_experts // moe.ep_size))


def check_expert_parallelism(moe: FusedMoEConfig) -> None:
    """Refuse a layer with fewer experts than ranks."""
    if moe.num_experts < moe.ep_size:
        feature = f"{moe.num_experts} experts on {moe.ep_size} ranks"
        advice = "Leave out --enable-expert-parallel"
        unsupported.refuse([feature], current_platform.device_name, advice)


class DispatchedExperts(UnquantizedFusedMoEMethod):
    """The unquantized MoE method: ``fused_experts``, or ``grouped_linear`` for the rarer forms."""

    @property
    def is_monolithic(self) -> bool:
        return False

    def maybe_make_prepare_finalize(  # patchkit: ignore[override] Called up to 0.27.
        self, *args: Any, **kwargs: Any
    ) -> None:
        """Do nothing: the layer itself moves tokens between ranks."""

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        check_expert_parallelism(self.moe)
        super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._activation = str(getattr(layer.activation, "value", layer.activation))
        self._gate = activation_function(self._activation, layer, self.moe)
        self._refuse_unsupported(layer)
        _, size, inner = layer.w2_weight.shape
        experts = most_experts(self.moe)
        # With expert parallelism, a fused kernel also computes the rows of other ranks' experts. So
        # it is used then only for CUDA graphs, which need it.
        skips_choices = self.moe.use_ep and not current().mode.graphs
        dtype: torch.dtype = layer.w2_weight.dtype
        self._is_fused = self._gate is FUSED_ACTIVATIONS.get(self._activation) and not (
            self.moe.has_bias or layer.apply_router_weight_on_input or skips_choices
        )
        if self._is_fused:
            top_k = self.moe.experts_per_token
            shape = dict(experts=max(experts, top_k), size=size, inner=inner, top_k=top_k)
            self._experts = resolve("fused_experts", dtype, activation=self._activation, **shape)
        else:
            assert self._gate is not None
            self._sorted = SortedExperts(layer, self.moe, self._gate, inner, dtype)
            self._up, self._down = (
                resolve("grouped_linear", dtype, experts=experts, rows=rows, columns=columns)
                for _, rows, columns in (layer.w13_weight.shape, layer.w2_weight.shape)
            )

    def _refuse_unsupported(self, layer: Any) -> None:
        keeps_kernels = _selection.current().keeps_vllm_kernels  # then vLLM applies LoRA to experts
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
        def up(rows: Tensor, ends: Tensor) -> Any:
            return self._up(rows, layer.w13_weight, ends)

        def down(rows: Tensor, ends: Tensor) -> Any:
            return self._down(rows, layer.w2_weight, ends)

        return self._sorted(layer, x, weights, ids, up, down)


@cache
def register() -> None:
    """Register ``DispatchedExperts`` as vLLM's unquantized MoE method."""
    CustomOp.register_oot(DispatchedExperts, name=UnquantizedFusedMoEMethod.__name__)
