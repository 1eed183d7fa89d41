"""The vendor's operators: published schemas, documented limits, and float32 bodies.

The limits of ``npu_*`` are those of the wheel's ``_op_plugin_docs.py``. Those of ``_npu_*`` are
from CANN's manual of the ATB library.
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F

from . import _chip, _memory
from ._chip import family, require
from ._memory import each, is_npu, on_device, on_host

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
PUBLIC = {}

_SCHEMAS = {
    line.partition("(")[0].partition("::")[2]: line
    for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()[1:]
}
_LIBRARIES = {name: torch.library.Library(name, "FRAGMENT") for name in ("npu", "atb")}


def operator(*chips, atb=None, on_cpu=lambda: ()):
    """Register a body, which gets host views. ``on_cpu`` names arguments that stay on the host."""

    def register(body):
        name = body.__name__
        namespace, _, schema = _SCHEMAS[name].partition("::")
        _LIBRARIES[namespace].define(schema)
        PUBLIC[name] = getattr(getattr(torch.ops, namespace), name)
        names = [argument.name for argument in PUBLIC[name].default._schema.arguments]

        def lower(argument, value):
            if not isinstance(value, torch.Tensor):
                return value
            place = "cpu" if argument in on_cpu() else "npu"
            require(value.device.type == place, f"{name}: {argument} must be on {place}")
            return on_host(value) if is_npu(value) else value

        def kernel(*args, **kwargs):
            _chip.drain()
            _chip.calls[name] += 1
            given = dict(zip(names, args, strict=False)) | kwargs
            try:
                require(family() in chips, f"{name} does not exist on this chip")
                require(name != os.environ.get("NPU_SIM_BROKEN"), f"{name} was told to fail")
                result = body(**{k: each(lambda x, k=k: lower(k, x), v) for k, v in given.items()})
            except _chip.LimitError as error:
                if atb is None:
                    raise
                return _chip.fail_later(atb, error)
            return each(lambda x: on_device(x) if isinstance(x, torch.Tensor) else x, result)

        _LIBRARIES[namespace].impl(name, kernel, "CompositeExplicitAutograd")
        return body

    return register


def require_dtype(allowed, *tensors):
    found = {tensor.dtype for tensor in tensors}
    require(len(found) == 1 and found <= set(allowed), f"takes one of {allowed}, not {found}")


def chip_dtypes(elsewhere):
    return (torch.float16,) if family() == "310P" else elsewhere


EVERY_CHIP = ("310P", "A2", "A3", "A5")
LARGE_CHIPS = ("A2", "A3", "A5")
ATB_CHIPS = ("310P", "A2", "A3")


def _formatted(tensor, acl_format):
    require(acl_format in (_memory.ND, _memory.FRACTAL_NZ), "only ND and FRACTAL_NZ are simulated")
    if acl_format == _memory.FRACTAL_NZ:
        require(tensor.dtype in HALVES and tensor.dim() >= 2, "FRACTAL_NZ is for half matrices")
        _memory.formats[tensor.data_ptr()] = acl_format
    return tensor


@operator(*EVERY_CHIP)
def empty_with_format(size, dtype=None, device=None, acl_format=2):
    return _formatted(torch.full(size, torch.nan, dtype=dtype, device="cpu"), acl_format)


@operator(*EVERY_CHIP)
def npu_format_cast(input, acl_format):
    return _formatted(input.clone(memory_format=torch.contiguous_format), acl_format)


@operator(*EVERY_CHIP, None)
def get_npu_format(input):
    return _memory.format_of(input)


def _normalize(x, gamma, epsilon, offset=0):
    require_dtype(FLOATS, x, gamma)
    require(2 <= x.dim() <= 8 and gamma.shape == x.shape[-1:], "2 to 8 axes, gamma for the last")
    reciprocal = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * reciprocal * (gamma.float() + offset)).to(x.dtype), reciprocal


@operator(*EVERY_CHIP)
def npu_rms_norm(input, gamma, epsilon=1e-6):
    return _normalize(input, gamma, epsilon)


@operator(*EVERY_CHIP)
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require_dtype(FLOATS, x1, x2)
    require(x1.shape == x2.shape, "the terms must have one shape")
    total = x1 + x2
    return *_normalize(total, gamma, epsilon), total


@operator("A2", "A3")
def npu_gemma_rms_norm(input, gamma, epsilon=1e-6):
    require(input.is_contiguous() and input.numel(), "takes no strided or empty tensor")
    return _normalize(input, gamma, epsilon, offset=1)


@operator(*EVERY_CHIP)
def npu_swiglu(input, dim=-1):
    require_dtype(FLOATS, input)
    require(input.shape[dim] % (32 if family() == "310P" else 2) == 0, "the axis is not aligned")
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


def _rotate(x, cos, sin, half):
    if half:
        first, second = x.float().chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2).float()
    return (x.float() * cos + turned * sin).to(x.dtype)


def _require_bsnd(x, cos, sin):
    require(x.dim() == 4 and x.numel(), "the input must be BSND, and not empty")
    require(cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3]), "cos and sin must be 1S1D")


@operator("A2", "A3")
def npu_rotary_mul(input, r1, r2, rotary_mode="half"):
    require_dtype(FLOATS, input, r1, r2)
    _require_bsnd(input, r1, r2)
    batch, _, heads, size = input.shape
    require(size < 896 and size % 2 == 0 and batch * heads < 1000, "D < 896 and B * N < 1000")
    require(rotary_mode in ("half", "interleave"), "unknown rotary_mode")
    return _rotate(input, r1, r2, rotary_mode == "half")


@operator(*EVERY_CHIP)
def npu_apply_rotary_pos_emb(query, key, cos, sin, layout="BSND", rotary_mode="half"):
    require_dtype(FLOATS, query, key, cos, sin)
    require(family() != "310P" or query.dtype != torch.bfloat16, "takes no bfloat16")
    require(layout == "BSND", "only BSND is simulated")
    if family() == "A5":
        require(query.shape[-1] <= 1024 and rotary_mode in ("half", "interleave"), "D <= 1024")
    else:
        require(query.shape[-1] in (64, 128) and rotary_mode == "half", "D is 64 or 128, by halves")
    for x in (query, key):
        _require_bsnd(x, cos, sin)
        x.copy_(_rotate(x, cos, sin, rotary_mode == "half"))
    return query.clone(), key.clone()


_first_table = None


@operator(*ATB_CHIPS, atb="RopeOperation")
def _npu_rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    global _first_table
    if _first_table is None:  # torch_npu expands the table once per process
        _first_table = cos_sin_cache.clone()
    require_dtype(chip_dtypes(HALVES), query, key, _first_table)
    require(_first_table.shape[1] == head_size, "the table must be as wide as a head")
    require(head_size % 16 == 0, "a head must be aligned to 32 bytes")
    halves = _first_table[positions.flatten()][:, None].chunk(2, -1)
    cos, sin = (x.repeat(1, 1, 2) if is_neox_style else x.repeat_interleave(2, -1) for x in halves)
    for x in (query, key):
        require(x.dim() == 2 and x.is_contiguous(), "takes dense [tokens, hidden]")
        heads = x.unflatten(1, (-1, head_size))
        heads.copy_(_rotate(heads, cos, sin, is_neox_style))


@operator(*LARGE_CHIPS)
def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    require_dtype(FLOATS, x)
    require(0 < k <= min(x.shape[-1], 1024) and finished is None, "0 < k <= min(experts, 1024)")
    weights, ids = x.float().softmax(-1).topk(k)
    rows = torch.arange(ids.numel(), device="cpu").view(k, -1).T
    return weights.to(x.dtype), ids.int(), rows.int()


@operator(*LARGE_CHIPS)
def npu_moe_gating_top_k(
    x, k, bias=None, k_group=1, group_count=1, group_select_mode=0, renorm=0, norm_type=0,
    routed_scaling_factor=1.0, eps=1e-20,
):  # fmt: skip
    require_dtype(FLOATS, x, x if bias is None else bias)
    per_group, rest = divmod(x.shape[-1], group_count)
    require(x.dim() == 2 and not rest and per_group > 2, "groups of more than 2 experts")
    require(-(-per_group // 32) * 32 * group_count <= 2048, "2,048 experts at most, aligned")
    require(1 <= k_group <= group_count and 1 <= k <= per_group * k_group, "k is out of range")
    require(renorm == 0, "renorm must be 0")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    merit = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    ranking = merit.topk(1 + group_select_mode).values.sum(-1).argsort(descending=True)
    kept = (ranking.argsort() < k_group)[..., None]
    ids = merit.where(kept, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


@operator(*EVERY_CHIP)
def npu_grouped_matmul(x, weight, group_list=None, split_item=0, group_type=None):
    require(len(x) == len(weight) == 1 and group_type == 0, "only groups of rows are simulated")
    (rows,), (matrices,) = x, weight
    require_dtype(chip_dtypes(FLOATS), rows, matrices)
    require(split_item in (2, 3) and (rows.dim(), matrices.dim()) == (2, 3), "2-D by 3-D")
    require(rows.stride(1) == 1, "x cannot be transposed")
    require(max(matrices.shape[1:]) < 65536, "an inner axis is too long")
    require(family() != "310P" or matrices.shape[2] % 16 == 0, "n must be a multiple of 16")
    require(group_list.dtype == torch.int64, "group_list must be int64")
    require(len(group_list) == len(matrices) <= 1024, "one end for each of 1,024 groups at most")
    require(group_list[-1] == len(rows) and (group_list.diff() >= 0).all(), "ends must cover x")
    parts = rows.float().tensor_split(group_list[:-1].tolist())
    return [torch.cat([a @ b.float() for a, b in zip(parts, matrices, strict=True)]).to(rows.dtype)]
