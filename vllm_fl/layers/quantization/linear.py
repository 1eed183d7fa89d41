"""Quantized linear layers, through ``quantized_linear``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.parameter import ModelWeightParameter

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
        if self._matmul is None:
            matrix = self._matrix
            matrix.check_loaded(layer)
            uses = dict(bias=layer.bias is not None, round_inputs=self._scheme.round_inputs)
            self._matmul = resolve("quantized_linear", matrix.dtype, **matrix.spec, **uses)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self._matmul(x, *self._matrix.of(layer), bias, self._scheme.round_inputs)
        return y

    def weight_reader(self, layer: Any) -> Callable[[], Tensor]:
        """Return a function that dequantizes the layer's weight."""
        matrix = self._matrix
        dequantize = resolve("dequantize", matrix.dtype, **matrix.spec)
        return lambda: dequantize(*matrix.of(layer), matrix.dtype)


def _loader(
    layer: Any, matrix: Matrix, rows: int, load: Callable[..., None], convert: Convert
) -> Callable[..., None]:
    def weight_loader(param: Tensor, loaded_weight: Tensor, *shard: Any, **named: Any) -> None:
        parts = [*shard, *named.values()]
        if (converted := convert(loaded_weight, repr(parts))) is None:
            return
        if not converted.is_floating_point():  # the weight, and not its scales or offsets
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
