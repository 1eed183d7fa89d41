"""Experts through our float32 products, which suit the few tokens that each expert gets."""

from __future__ import annotations

from torch import Tensor

from vllm_fl.devices.cpu import linear
from vllm_fl.ops import Spec
from vllm_fl.ops.backends import reference


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return reference.grouped_linear(rows, weights.data, ends, linear.linear)


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    rows, order, ends = reference.sort_by_expert(x, ids, len(w13))
    hidden = reference.activate(grouped_linear(rows, w13, ends), activation)
    return reference.sum_by_token(grouped_linear(hidden, w2, ends), order, weights)


def limits(spec: Spec) -> str | None:
    return linear.limits(Spec.of("linear", spec.dtype, rows=spec["size"], columns=spec["inner"]))
