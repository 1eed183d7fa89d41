"""The kernels behind torch_npu's own operators, attention aside. All compute in float32.

Their limits are those of the wheel's ``_op_plugin_docs.py``, and of CANN's manual of ATB.
"""

import struct

import torch
import torch.nn.functional as F

from cann import ledger, quantized
from cann.calls import call, kernel
from cann.operands import require


def operation(name, parameters):
    """One of ATB's. The function gets the fields of its parameters, then inputs and outputs."""

    def register(function):
        @call("pa", name)
        def launch(fields, operands):
            ledger.admit(name, operands)
            function(*struct.unpack_from(parameters, fields), *operands)

    return register


def alike(*tensors):
    require(len({x.dtype for x in tensors}) == 1, "the operands must have one dtype")


@kernel("ttdoo", "RmsNorm")
def rms_norm(x, gamma, epsilon, offset=0):
    require(x.dim() <= 8 and gamma.shape == x.shape[-1:], "gamma is for the last of up to 8 axes")
    reciprocal = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x.float() * reciprocal * (gamma.float() + offset), reciprocal


@kernel("tttdooo", "AddRmsNorm")
def add_rms_norm(x1, x2, gamma, epsilon):
    alike(x1, x2, gamma)
    require(x1.shape == x2.shape, "the terms must have one shape")
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@kernel("ttdoo", "GemmaRmsNorm")
def gemma_rms_norm(x, gamma, epsilon):
    require(x.is_contiguous() and x.numel(), "takes no strided or empty tensor")
    return rms_norm(x, gamma, epsilon, offset=1)


@kernel("tio", "SwiGlu")
def swiglu(x, dim):
    require(x.shape[dim] % (32 if ledger.chip() == "310P" else 2) == 0, "the axis is not aligned")
    gate, up = x.float().chunk(2, dim)
    return F.silu(gate) * up


def _rotate(x, cos, sin, by_halves):
    alike(x, cos, sin)
    if by_halves:
        first, second = x.float().chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2).float()
    return x.float() * cos + turned * sin


def _require_bsnd(x, cos, sin):
    require(x.dim() == 4 and x.numel(), "the input must be BSND, and not empty")
    require(cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3]), "cos and sin must be 1S1D")


@kernel("tttio", "RotaryPositionEmbedding")
@kernel("ttti0o", "RotaryPositionEmbeddingV2")
def rotary_mul(x, cos, sin, mode):
    _require_bsnd(x, cos, sin)
    batch, _, heads, size = x.shape
    require(size < 896 and size % 2 == 0 and batch * heads < 1000, "D < 896 and B * N < 1000")
    require(mode in (0, 1), "the stand-in rotates by halves or by pairs")
    return _rotate(x, cos, sin, mode == 0)


@kernel("mmttis", "ApplyRotaryPosEmbV2")
@kernel("mmtti", "ApplyRotaryPosEmb")
def apply_rotary(query, key, cos, sin, layout, mode="half"):
    require(layout == 1, "the stand-in takes only BSND")
    if ledger.chip():
        require(query.shape[-1] in (64, 128) and mode == "half", "D is 64 or 128, by halves")
    for x in (query, key):
        _require_bsnd(x, cos, sin)
    return [_rotate(x, cos, sin, mode == "half") for x in (query, key)]


@operation("RopeOperation", "i")
def rope(coefficient, query, key, cos, sin, *_):
    size = cos.shape[1]
    require(size % 16 == 0, "a head must be aligned to 32 bytes")
    require(coefficient in (2, size), "the coefficient is 2 or the head size")
    for x in (query, key):
        require(len(x.shape) == 2 and x.shape[1] % size == 0, "takes [tokens, heads * size]")
        heads = x.value.unflatten(1, (-1, size))
        heads.copy_(_rotate(heads, cos.value[:, None], sin.value[:, None], coefficient == 2))


@kernel("t0iooo", "MoeGatingTopKSoftmax")
def softmax_top_k(x, k):
    require(0 < k <= min(x.shape[-1], 1024), "0 < k <= min(experts, 1024)")
    weights, ids = x.float().softmax(-1).topk(k)
    return weights, ids, torch.arange(ids.numel()).view(k, -1).T


@kernel("ttiiiiii-ddooo", "MoeGatingTopK")
@kernel("tt00iiiiii-ddooo", "MoeGatingTopKV2")
def grouped_top_k(x, bias, k, top_groups, groups, by_two, renorm, sigmoid, scale, epsilon):
    per_group, rest = divmod(x.shape[-1], groups)
    require(x.dim() == 2 and not rest and per_group > 2, "groups of more than 2 experts")
    require(-(-per_group // 32) * 32 * groups <= 2048, "2,048 experts at most, aligned")
    require(1 <= top_groups <= groups and 1 <= k <= per_group * top_groups, "k is out of range")
    require(renorm == 0, "renorm must be 0")
    scores = x.float().sigmoid() if sigmoid else x.float().softmax(-1)
    merit = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    ranking = merit.topk(1 + by_two).values.sum(-1).argsort(descending=True)
    kept = (ranking.argsort() < top_groups)[..., None]
    ids = merit.where(kept, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if sigmoid:
        weights = weights / (weights.sum(-1, keepdim=True) + epsilon)
    return weights * scale, ids, scores


def _sort_by_expert(x, ids, experts):
    require(x.dim() == ids.dim() == 2 and len(x) == len(ids) > 0, "[rows, H] and [rows, K]")
    require(ids.dtype == torch.int32 and 0 <= ids.min() <= ids.max() < experts, "no such expert")
    order = ids.flatten().argsort(stable=True)
    return x[order // ids.shape[1]], order.argsort(), ids.flatten().bincount(minlength=experts)


@kernel("tti-iii-ooo-", "MoeInitRoutingV2")
def init_routing_v2(x, ids, active, experts, pads, kind):
    require(active == ids.numel() and not pads and kind == 1, "all rows, and each expert's end")
    rows, places, counts = _sort_by_expert(x, ids, experts)
    return rows, places, counts.cumsum(0)


@kernel("tt00i-iiibitiooo-", "MoeInitRoutingV3")
def init_routing(x, ids, active, experts, pads, kind, counts_them, rounds, span, scatters):
    require(active == ids.numel() and span == [0, experts], "the stand-in routes every row")
    require(counts_them and kind < 2 and (pads, rounds, scatters) == (0, -1, 0), "the plain form")
    rows, places, counts = _sort_by_expert(x, ids, experts)
    return rows, places, counts if kind else counts.cumsum(0)


@kernel("tttb-o", "MoeTokenUnpermute")
def unpermute(rows, places, weights, is_padded):
    require(places.dtype == torch.int32 and not is_padded, "int32 indices, without padding")
    require(weights.shape[1] <= 512 and weights.numel() == len(places), "a weight for each row")
    return (rows[places].float().unflatten(0, weights.shape) * weights[..., None]).sum(1)


@kernel("tt0t0tttt000iiii0o", "GroupedMatmulV5")
@kernel("tt0t0tttt000iiiio", "GroupedMatmulV4")
def grouped_product(xs, weights, scales, antiquant_scales, antiquant_offsets, steps, ends, *how):
    split, *others = how
    require(split in (2, 3) and not any(others), "only groups of rows")
    (rows,), (matrices,) = xs, weights
    require((rows.dim(), matrices.dim()) == (2, 3), "2-D by 3-D")
    require(rows.stride(1) == 1, "x cannot be transposed")
    if not matrices.is_floating_point():
        factors = scales, steps, antiquant_scales, antiquant_offsets
        rows, matrices = quantized.grouped_operands(rows, matrices, *factors)
    alike(rows, matrices)
    require(max(matrices.shape[1:]) < 65536, "an inner axis is too long")
    require(ledger.chip() != "310P" or matrices.shape[2] % 16 == 0, "n must be a multiple of 16")
    require(len(ends) == len(matrices) <= 1024, "one end for each of 1,024 groups at most")
    return quantized.by_group(rows, matrices, ends)
