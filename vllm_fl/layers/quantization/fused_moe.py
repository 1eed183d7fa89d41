"""Quantized experts, through ``quantized_grouped_linear``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.platforms import current_platform

from vllm_fl.compat import layers as compat
from vllm_fl.layers.moe import activation_function, check_expert_parallelism, run_by_expert
from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.layers.quantization.weights import Convert, Matrix
from vllm_fl.ops.manager import resolve
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig


class QuantizedExperts(FusedMoEMethodBase):
    """The MoE method for quantized experts."""

    def __init__(self, moe: FusedMoEConfig, scheme: Scheme, name: str) -> None:
        super().__init__(moe)
        self._scheme, self._name = scheme, name
        self._matmuls: list[Callable[..., Tensor]] = []

    @property
    def is_monolithic(self) -> bool:
        return False

    def maybe_make_prepare_finalize(  # patchkit: ignore[override] Called up to 0.27.
        self, *args: Any, **kwargs: Any
    ) -> None:
        """Do nothing: the layer itself moves tokens between ranks."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Return ``None``: only vLLM's own kernels need such a config."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        check_expert_parallelism(self.moe)
        activation = str(getattr(layer.activation, "value", layer.activation))
        self._gate = activation_function(activation, layer, self.moe)
        features = {
            f"experts with the activation {activation}": self._gate is None,
            "zero-computation experts": getattr(layer, "zero_expert_num", 0),
            "quantized experts with biases": self.moe.has_bias,
        }
        unsupported.refuse(
            [f for f, used in features.items() if used], current_platform.device_name
        )

        size, inner = hidden_size, intermediate_size_per_partition
        whole, halves = inner * self.moe.tp_size, 2 if self.moe.is_act_and_mul else 1
        matrix = partial(Matrix, self._scheme, self._name, dtype=params_dtype)
        self._matrices = (
            matrix((num_experts, halves * inner, size), (whole, size), prefix="w13_"),
            matrix((num_experts, size, inner), (size, whole), prefix="w2_"),
        )
        for each, rows in zip(self._matrices, (whole, size), strict=True):
            each.create(layer, partial(_loader, each, rows, extra_weight_attrs["weight_loader"]))

    def process_weights_after_loading(self, layer: Any) -> None:
        # The largest shard, so that all ranks ask for the same kernel.
        experts = -(-self.moe.num_experts // self.moe.ep_size)
        uses = dict(experts=experts, round_inputs=self._scheme.round_inputs)
        for matrix in self._matrices[len(self._matmuls) :]:
            matrix.check_loaded(layer)
            matmul = resolve("quantized_grouped_linear", matrix.dtype, **matrix.spec, **uses)
            self._matmuls.append(matmul)

    def apply(self, layer: Any, x: Tensor, *args: Any, **routing: Any) -> Tensor:
        weights, ids = compat.routing(layer, x, routing)
        (up, down), round_inputs = self._matmuls, self._scheme.round_inputs
        w13, w2 = (matrix.of(layer) for matrix in self._matrices)

        def experts(rows: Tensor, ends: Tensor, order: Tensor) -> Tensor:
            assert self._gate is not None
            hidden = self._gate(up(rows, *w13, ends, round_inputs))
            return down(hidden, *w2, ends, round_inputs)

        return run_by_expert(experts, layer, x, weights, ids, len(w2[0]), self.moe.use_ep)


def _loader(
    matrix: Matrix, rows: int, load: Callable[..., bool | None], convert: Convert
) -> Callable[..., bool | None]:
    @wraps(load)
    def weight_loader(
        param: Tensor, loaded_weight: Tensor, weight_name: str, *where: Any, **named: Any
    ) -> bool | None:
        part = repr([*where[:2], named.get("shard_id"), named.get("expert_id")])
        if (converted := convert(loaded_weight, part)) is None:
            return True
        if not converted.is_floating_point():  # the weight, and not its scales or offsets
            matrix.check_size(converted, rows)
        # vLLM tells from the name how to shard, and all of ours are sharded as weights are.
        return load(param, converted, "weight", *where, **named)

    return weight_loader
