"""Ascend's quantized matmuls. Each passes the ``[rows, columns]`` weight as a transposed view."""

from __future__ import annotations

from functools import cache

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.devices.ascend.kv_cache_format import FRACTAL_NZ
from vllm_fl.ops.kernel import Kernel, Spec


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    round_inputs: bool,
) -> Tensor:
    """W8A8 by ``npu_quant_matmul``, and weight-only by ``npu_weight_quant_batchmatmul``."""
    y: Tensor
    rows = x.flatten(0, -2).contiguous()
    if not len(rows):  # no operator here takes an empty tensor
        return x.new_empty(*x.shape[:-1], len(weight))
    if round_inputs:
        codes, steps = torch_npu.npu_dynamic_quant(rows)
        y = torch_npu.npu_quant_matmul(
            codes, weight.T, scales[:, 0], pertoken_scale=steps, bias=bias, output_dtype=x.dtype
        )
    else:
        groups = scales.shape[1]
        y = torch_npu.npu_weight_quant_batchmatmul(
            rows,
            weight.T,
            _by_column(scales),
            None if offsets is None else _by_column(offsets),
            bias=bias.float() if bias is not None and x.dtype == torch.bfloat16 else bias,
            antiquant_group_size=x.shape[-1] // groups if groups > 1 else 0,
        )
    return y.view(*x.shape[:-1], -1)


def quantized_grouped_linear(
    rows: Tensor,
    weights: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    ends: Tensor,
    round_inputs: bool,
) -> Tensor:
    """The grouped matmul of quantized experts."""
    y: Tensor
    scales = _by_column(scales)
    if chips.current() is chips.P310:
        y = torch_npu.npu_quant_grouped_matmul_dequant(rows, weights, scales, ends)
    elif round_inputs:
        codes, steps = torch_npu.npu_dynamic_quant(rows)
        (y,) = torch_npu.npu_grouped_matmul(
            [codes],
            [weights.mT],
            scale=[scales],
            per_token_scale=[steps],
            group_list=ends,
            split_item=2,
            group_type=0,
            output_dtype=rows.dtype,
        )
    else:
        zeros = (
            _zeros(scales.shape, rows.dtype, rows.device)
            if offsets is None
            else _by_column(offsets)
        )
        (y,) = torch_npu.npu_grouped_matmul(
            [rows],
            [weights.mT],
            antiquant_scale=[scales],
            antiquant_offset=[zeros],
            group_list=ends,
            split_item=2,
            group_type=0,
        )
    return y


def _lay_out(spec: Spec, weight: Tensor, *factors: Tensor | None) -> tuple[Tensor | None, ...]:
    """Do once what CANN would do at every call: cast to FRACTAL_NZ, and copy experts' scales."""
    if chips.current().fractal and spec["round_inputs"]:
        weight = torch_npu.npu_format_cast(weight, FRACTAL_NZ)
    if spec.op == "quantized_linear":
        return weight, *factors
    dtype = torch.bfloat16 if spec.dtype == torch.bfloat16 else None
    return weight, *(x if x is None else x.to(dtype).mT.contiguous().mT for x in factors)


def _by_column(factors: Tensor) -> Tensor:
    """Transpose scales or offsets to match the weight, and drop the group axis if it has size 1."""
    return factors[..., 0] if factors.shape[-1] == 1 else factors.mT


@cache
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zero offsets, which the grouped matmul requires."""
    return torch.zeros(shape, dtype=dtype, device=device)


def _limits(spec: Spec) -> str | None:
    kind, groups, sizes = spec["kind"], spec["groups"], (spec["rows"], spec["columns"])
    for_experts = spec.op == "quantized_grouped_linear"
    if kind in ("fp8", "fp4"):
        return f"has no matmul for {kind.upper()}"
    if max(sizes) >= 65_536 or (for_experts and spec["experts"] > 1024):
        return "takes 1,024 experts at most, with sizes below 65,536"
    if 1 in sizes or (kind, sizes[1]) == ("int4", 8):  # a transpose would not show in the strides
        return "takes no weight of one row or word"
    if chips.current() is chips.P310:
        if kind == "int4" or groups > 1:
            return "takes only int8 with a scale for each row on this chip"
        if for_experts and (not spec["round_inputs"] or any(size % 16 for size in sizes)):
            return "takes only W8A8 experts, with sizes that are multiples of 16, on this chip"
    if groups > 1 and for_experts and kind == "int8":
        return "takes int8 experts only with a scale for each row"
    return (
        "needs groups of a multiple of 32 columns"
        if groups > 1 and sizes[1] // groups % 32
        else None
    )


def kernels(halves: tuple[torch.dtype, ...]) -> list[Kernel]:
    """Return the quantized kernels for these activation dtypes."""
    return [
        Kernel("quantized_linear", quantized_linear, halves, _limits, lay_out=_lay_out),
        Kernel(
            "quantized_grouped_linear", quantized_grouped_linear, halves, _limits, lay_out=_lay_out
        ),
    ]
