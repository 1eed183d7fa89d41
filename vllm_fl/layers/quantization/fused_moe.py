"""Quantized experts, through ``quantized_grouped_linear``."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.platforms import current_platform

from vllm_fl._errors import SetupError
from vllm_fl.compat import layers as compat
from vllm_fl.layers.moe import (
    SortedExperts,
    activation_function,
    check_expert_parallelism,
    most_experts,
)
from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.layers.quantization.weights import Convert, Matrix
from vllm_fl.ops.manager import resolve
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig


class QuantizedExperts(FusedMoEMethodBase):
    """The MoE method for quantized experts. ``w13`` and ``w2`` each have their scheme."""

    def __init__(self, moe: FusedMoEConfig, schemes: tuple[Scheme, Scheme], name: str) -> None:
        super().__init__(moe)
        self._schemes, self._name = schemes, name
        self._matrices: tuple[Matrix, ...] = ()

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
        is_mxfp4 = self._schemes[0].layout == "mxfp4"
        features = {
            f"experts with the activation {activation}": self._gate is None,
            "zero-computation experts": getattr(layer, "zero_expert_num", 0),
            "quantized experts with biases": self.moe.has_bias and not is_mxfp4,
        }
        unsupported.refuse(
            [f for f, used in features.items() if used], current_platform.device_name
        )

        size, inner = hidden_size, intermediate_size_per_partition
        if is_mxfp4:
            return self._create_mxfp4(layer, num_experts, size, inner, params_dtype)
        whole, halves = inner * self.moe.tp_size, 2 if self.moe.is_act_and_mul else 1
        up, down = (partial(Matrix, each, self._name, dtype=params_dtype) for each in self._schemes)
        self._matrices = (
            up((num_experts, halves * inner, size), (whole, size), prefix="w13_"),
            down((num_experts, size, inner), (size, whole), prefix="w2_"),
        )
        for each, rows in zip(self._matrices, (whole, size), strict=True):
            each.create(layer, partial(_loader, each, rows, extra_weight_attrs["weight_loader"]))
        return None

    def _create_mxfp4(
        self, layer: Any, experts: int, size: int, share: int, dtype: torch.dtype
    ) -> None:
        """Create gpt-oss's parameters. Its model shards them itself, in whole groups of columns."""
        scheme, whole = self._schemes[0], share * self.moe.tp_size
        inner = -(-share // scheme.columns) * scheme.columns
        filled = Fraction(min(max(whole - self.moe.tp_rank * inner, 0), inner), inner)
        shapes = dict(w13_=(2 * inner, size), w2_=(size, inner))
        self._matrices = tuple(
            Matrix(scheme, self._name, (experts, *shape), shape, dtype, prefix)
            for prefix, shape in shapes.items()
        )
        for axis, matrix in enumerate(self._matrices, 1):
            matrix.create(layer, partial(_shard_loader, axis, filled))
        for (prefix, (rows, _)), part in zip(shapes.items(), (filled, Fraction(1)), strict=True):
            bias: Any = torch.nn.Parameter(torch.zeros(experts, rows, dtype=dtype), False)
            bias.weight_loader = _shard_loader(1, part, lambda _, tensor, __: tensor)
            layer.register_parameter(f"{prefix}bias", bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        assert self._gate is not None
        w2 = self._matrices[1]
        self._sorted = SortedExperts(layer, self.moe, self._gate, w2.spec["columns"], w2.dtype)
        self._matmuls = list(map(partial(self._prepare, layer), self._matrices, self._schemes))

    def _prepare(self, layer: Any, matrix: Matrix, scheme: Scheme) -> Callable[..., Tensor]:
        experts = most_experts(self.moe)
        if kernel := matrix.prepare(layer, "quantized_grouped_linear", experts=experts):
            return lambda parts, rows, ends: kernel(rows, *parts, ends, scheme.round_inputs)
        sizes = {name: matrix.spec[name] for name in ("rows", "columns")}
        plain = resolve("grouped_linear", matrix.dtype, experts=experts, **sizes)
        return lambda parts, rows, ends: plain(rows, parts[0], ends)

    def apply(  # patchkit: ignore[override] 0.14 has a router before x, and passes both by name.
        self, layer: Any, x: Tensor, *args: Any, **routing: Any
    ) -> Tensor:
        weights, ids = compat.routing(layer, x, routing)
        pairs = zip(self._matmuls, self._matrices, strict=True)
        up, down = (partial(matmul, matrix.of(layer)) for matmul, matrix in pairs)
        return self._sorted(layer, x, weights, ids, up, down)


def _loader(
    matrix: Matrix, rows: int, load: Callable[..., bool | None], convert: Convert, is_weight: bool
) -> Callable[..., bool | None]:
    @wraps(load)
    def weight_loader(
        param: Tensor, loaded_weight: Tensor, weight_name: str, *where: Any, **named: Any
    ) -> bool | None:
        part = repr([*where[:2], named.get("shard_id"), named.get("expert_id")])
        if (converted := convert(param, loaded_weight, part)) is None:
            return True
        if is_weight:
            matrix.check_size(converted, rows)
        # vLLM tells from the name how to shard, and all of ours are sharded as weights are.
        return load(param, converted, "weight", *where, **named)

    return weight_loader


def _shard_loader(axis: int, filled: Fraction, convert: Convert, *_: bool) -> Callable[..., None]:
    """A loader for this rank's shard of all experts, which fills that much of one axis."""

    def weight_loader(param: Tensor, loaded_weight: Tensor, weight_name: str, **_: Any) -> None:
        shard = loaded_weight
        if not filled:
            param.data.zero_()
            return
        if filled < 1:
            padding = int(shard.shape[axis] / filled) - shard.shape[axis]
            shard = F.pad(shard, (*[0, 0] * (shard.dim() - 1 - axis), 0, padding))
        if (converted := convert(param, shard, "")) is None or converted.shape != param.shape:
            raise SetupError(f"the checkpoint's {weight_name} has another shape than the model's.")
        param.data.copy_(converted)

    return weight_loader
