"""The kernels for quantized weights. Their limits are those of CANN's source and manuals."""

import torch

from cann import ledger
from cann.calls import kernel
from cann.operands import require

HALVES = (torch.float16, torch.bfloat16)


@kernel("t00eoo0", "DynamicQuantV2")
def dynamic_quant(x, dtype=2):
    require(x.dim() > 1 and x.dtype in HALVES and dtype == 2, "rounds rows of halves to int8")
    steps = x.float().abs().amax(dim=-1) / 127
    return (x.float() / steps[..., None]).nan_to_num().round(), steps


@kernel("tttt0000tbbio", "QuantMatmulV5", "QuantMatmulWeightNz")
def quant_matmul(x, weight, steps, scales, bias, *transposes_and_group):
    require(not any(transposes_and_group), "the stand-in takes no flags")
    require(x.dtype == weight.dtype == torch.int8 and x.numel(), "multiplies int8, and not nothing")
    require(max(weight.shape) < 65536, "an axis is too long")
    require(steps.shape == x.shape[:1] and steps.dtype == torch.float32, "a float32 for each row")
    require(scales.shape == weight.shape[1:], "a scale for each column")
    y = (x.double() @ weight.double()) * steps[:, None] * scales
    return y if bias is None else y + bias


@kernel("tttt00teo", "WeightQuantBatchMatmulV2")
def weight_quant_matmul(x, weight, scales, offsets, bias, group):
    for each in filter(torch.is_tensor, (x, weight, scales, offsets)):
        require(each.is_contiguous() or each.mT.is_contiguous(), "takes no other strides")
    require(x.dim() == weight.dim() == 2 and x.numel(), "2-D by 2-D, and not empty")
    require(ledger.chip() != "310P" or not group, "the 310P takes no groups")
    if bias is not None:
        require(bias.dtype == (torch.float32 if x.dtype == torch.bfloat16 else x.dtype), "bias")
    require(len(scales) == (x.shape[1] // group if group else weight.shape[1]), "a scale's shape")
    y = x.float() @ restored(x.dtype, weight, scales, offsets)
    return y if bias is None else y + bias


def restored(dtype, weight, scales, offsets):
    """``[..., k, n]``. Scales and offsets are ``[..., n]``, or ``[..., groups, n]``."""
    require(dtype in HALVES and scales.dtype == dtype, "scales have the input's dtype, a half")
    if offsets is not None:
        require((offsets.shape, offsets.dtype) == (scales.shape, dtype), "offsets are as scales")
    if weight.dtype == torch.int32:  # each holds eight values of the axis that is dense in memory
        is_transposed = weight.stride(-2) == 1
        words = (weight.mT if is_transposed else weight)[..., None]
        weight = (words << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(-2)
        weight = weight.mT if is_transposed else weight
    require(max(weight.shape[-2:]) < 65536, "an axis is too long")

    def spread(factors):
        factors = factors if factors.dim() == weight.dim() else factors[..., None, :]
        return factors.float().repeat_interleave(weight.shape[-2] // factors.shape[-2], dim=-2)

    values = weight.float() if offsets is None else weight + spread(offsets)
    return (values * spread(scales)).to(dtype).float()


def grouped_operands(rows, matrices, scales, steps, antiquant_scales, antiquant_offsets):
    """For the grouped product: what its quantized operands stand for."""
    require(ledger.chip() != "310P", "the 310P has only float16 for this product")
    if rows.dtype == torch.int8:
        (scales,), (steps,) = scales, steps
        require(matrices.dtype == torch.int8 and scales.dim() == 2, "int8, and [groups, n] scales")
        require(steps.shape == rows.shape[:1], "a scale for each row")
        return rows * steps[:, None], matrices * scales.float()[:, None]
    require(antiquant_scales and antiquant_offsets, "antiquant needs both scales and offsets")
    is_dense = all(x.is_contiguous() for x in (*antiquant_scales, *antiquant_offsets))
    require(is_dense, "CANN would copy these strided scales at every call")
    require(matrices.dtype == torch.int32 or antiquant_scales[0].dim() == 2, "int8 has no groups")
    return rows.float(), restored(rows.dtype, matrices, *antiquant_scales, *antiquant_offsets)


def by_group(rows, matrices, ends):
    """Rows behind the last group are left as they were, which may be anything."""
    require(ends[-1] <= len(rows) and (ends.diff() >= 0).all(), "the ends must lie within x")
    *parts, rest = rows.float().tensor_split(ends.tolist())
    products = [a @ b.float() for a, b in zip(parts, matrices, strict=True)]
    return torch.cat([*products, rest.new_full((len(rest), matrices.shape[2]), torch.nan)])


@kernel("tttt0000sbo", "QuantGroupedMatmulDequantWeightNZ")
def round_and_multiply(x, weights, scales, ends, mode, is_transposed):
    require(mode == "pertoken" and is_transposed, "rounds each token, for [groups, n, k] weights")
    require(not any(size % 16 for size in weights.shape[1:]), "n and k are multiples of 16")
    require(scales.shape == weights.shape[:2], "scales are [groups, n]")
    codes, steps = dynamic_quant(x)
    return by_group(codes * steps[:, None], (weights * scales[..., None]).mT, ends)
