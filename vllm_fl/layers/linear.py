"""vLLM's unquantized matmul, through the ``linear`` operator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops import Spec
from vllm_fl.ops.manager import current


def gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Replaces ``default_unquantized_gemm``: calls the kernel that was chosen for the layer."""
    return getattr(layer, "fl_gemm", F.linear)(x, weight, bias)


def is_dispatched() -> bool:
    """Whether vLLM calls ``gemm``. It does not where a ``*.matrix-product`` patch is left out."""
    from vllm.model_executor.layers import utils

    return utils.default_unquantized_gemm is gemm


def choose(model: torch.nn.Module) -> None:
    """Choose a ``linear`` kernel for each linear layer and embedding of a model."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    # A tied embedding is also the model's head.
    for layer, spec in specs(model, LinearBase, VocabParallelEmbedding):
        layer.fl_gemm = current().resolve(spec)


def specs(model: torch.nn.Module, *kinds: type) -> Iterator[tuple[Any, Spec]]:
    """Yield each layer of these classes that has a plain 2-D weight, with its ``Spec``."""
    for layer in model.modules():
        weight = getattr(layer, "weight", None) if isinstance(layer, kinds) else None
        is_quantized = hasattr(getattr(layer, "quant_method", None), "weight_reader")
        if weight is not None and weight.dim() == 2 and not is_quantized:
            rows, columns = weight.shape
            bias = getattr(layer, "bias", None) is not None
            yield layer, Spec.of("linear", weight.dtype, rows=rows, columns=columns, bias=bias)
