"""Quantized linear layers, through ``quantized_linear``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.platforms import current_platform

from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.layers.quantization.weights import Convert, Matrix
from vllm_fl.ops.manager import resolve


class QuantizedLinear(LinearMethodBase):
    """The linear method for quantized weights."""

    def __init__(self, scheme: Scheme, name: str) -> None:
        self._scheme, self._name = scheme, name
        self._matmul: Any = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        whole = getattr(layer, "org_vocab_size", output_size), input_size
        self._matrix = Matrix(self._scheme, self._name, shape, whole, params_dtype)
        load = getattr(layer, "weight_loader_v2", extra_weight_attrs["weight_loader"])
        self._matrix.create(layer, partial(_loader, layer, self._matrix, whole[0], load))

    def process_weights_after_loading(self, layer: Any) -> None:
        is_read, has_bias = self._name.endswith("kv_b_proj"), layer.bias is not None  # MLA's
        self._matmul = self._matrix.prepare(layer, "quantized_linear", is_read, bias=has_bias)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = self._matrix.of(layer)
        if self._matrix.is_expanded:
            return F.linear(x, parts[0], bias)
        y: Tensor = self._matmul(x, *parts, bias, self._scheme.round_inputs)
        return y

    def weight_reader(self, layer: Any) -> Callable[[], Tensor]:
        """Return a function that gives the layer's plain weight."""
        matrix = self._matrix
        if current_platform.fl_device.expands_weights:
            return lambda: matrix.of(layer)[0]
        dequantize = resolve("dequantize", matrix.dtype, **matrix.spec)
        return lambda: dequantize(*matrix.of(layer), matrix.dtype)


def _loader(
    layer: Any,
    matrix: Matrix,
    rows: int,
    load: Callable[..., None],
    convert: Convert,
    is_weight: bool,
) -> Callable[..., None]:
    def weight_loader(param: Tensor, loaded_weight: Tensor, *shard: Any, **named: Any) -> None:
        parts = [*shard, *named.values()]
        if (converted := convert(param, loaded_weight, repr(parts))) is None:
            return
        if is_weight:
            matrix.check_size(converted, _shard_rows(layer, *parts[:1]) or rows)
        plain = ModelWeightParameter(data=param.data, input_dim=1, output_dim=0, weight_loader=load)
        if isinstance(layer, LinearBase):  # it may be one that is not sharded
            plain.tp_rank, plain.tp_size = layer.tp_rank, layer.tp_size
        load(plain, converted, *shard, **named)

    return weight_loader


def _shard_rows(layer: Any, shard: object = None) -> int | None:
    """Return the unsharded rows of one part of a fused layer, or ``None`` for the whole layer."""
    if shard in ("k", "v"):
        size = getattr(layer, "v_head_size", None) if shard == "v" else None
        return int(layer.total_num_kv_heads * (size or layer.head_size))
    index = 0 if shard == "q" else shard
    return int(layer.output_sizes[index]) if isinstance(index, int) else None
