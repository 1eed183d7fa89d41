"""Ascend's ``vendor`` back end: adapters for torch_npu's kernels, within the documented limits."""

from __future__ import annotations

from functools import partial

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention, chips, mamba, mla, quantization
from vllm_fl.devices.ascend import weight_format as fractal
from vllm_fl.ops.backends import reference
from vllm_fl.ops.kernel import Kernel, Spec, UnavailableError


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm by ``npu_rms_norm``."""
    return torch_npu.npu_rms_norm(x, weight, eps)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Residual add and RMS norm by ``npu_add_rms_norm``."""
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
    return normed, total


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's RMS norm, by ``npu_gemma_rms_norm`` on the chips that have it."""
    if chips.current() in (chips.A2, chips.A3) and x.numel():
        return torch_npu.npu_gemma_rms_norm(x.contiguous(), weight, eps)[0]
    return rms_norm(x, 1 + weight, eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """The SiLU gate by ``npu_swiglu``."""
    # Checked at each call, because a gate is chosen before its size is known.
    if chips.current() is chips.P310 and x.shape[-1] % 32:
        return reference.silu_and_mul(x)
    return torch_npu.npu_swiglu(x)


_atb_table: Tensor | None = None


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool
) -> tuple[Tensor, Tensor]:
    """RoPE. The kernels rotate whole heads, so they get only the features that rotate."""
    global _atb_table
    chip, width = chips.current(), cos_sin.shape[1]
    # The ATB operator keeps the first table that it sees for the life of the process, and Gemma 3
    # has two. Any other goes to a kernel that is handed its cosines and sines.
    atb = chip.atb and width % 16 == 0 and query.dtype != torch.float32
    if atb and _atb_table is None:
        _atb_table = cos_sin
    atb = atb and cos_sin is _atb_table
    if not atb and chip is chips.P310 and not (neox and width in (64, 128)):
        return reference.rotary_embedding(positions, query, key, cos_sin, neox)

    q, k = query[..., :width].contiguous(), key[..., :width].contiguous()
    if atb:
        torch_npu._npu_rotary_embedding(positions, q.flatten(1), k.flatten(1), width, cos_sin, neox)
    else:
        q, k = _rotate(q, k, cos_sin.index_select(0, positions), neox)
    if width == query.shape[-1]:
        return q, k
    return torch.cat((q, query[..., width:]), dim=-1), torch.cat((k, key[..., width:]), dim=-1)


def _rotate(query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool) -> tuple[Tensor, Tensor]:
    cos, sin = (
        torch.stack((half, half), dim=-2 if neox else -1).flatten(-2)
        for half in cos_sin[None, :, None].chunk(2, dim=-1)
    )
    mode = "half" if neox else "interleave"
    if chips.current() in (chips.A2, chips.A3):
        query, key = (torch_npu.npu_rotary_mul(x[None], cos, sin, mode) for x in (query, key))
    else:
        query, key = torch_npu.npu_apply_rotary_pos_emb(
            query[None], key[None], cos, sin, layout="BSND", rotary_mode=mode
        )
    return query[0], key[0]


def topk_routing(
    logits: Tensor, bias: Tensor | None, top_k: int, scoring: str, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Top-k MoE routing by ``npu_moe_gating_top_k_softmax``, or as one group."""
    if bias is not None or scoring != "softmax":
        return grouped_topk(logits, bias, top_k, scoring, renormalize, scale, 1, 1)
    weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=top_k)
    return _weigh(weights, renormalize, scale), ids


def grouped_topk(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    """Grouped top-k MoE routing by ``npu_moe_gating_top_k``."""
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(
        logits,
        top_k,
        bias=bias,
        k_group=top_groups,
        group_count=groups,
        group_select_mode=int(bias is not None),
        norm_type=int(scoring == "sigmoid"),
        routed_scaling_factor=scale,
    )
    if scoring == "sigmoid" and renormalize:
        return weights, ids
    # The kernel has no switch for renormalizing, so otherwise only its choice is kept.
    return _weigh(reference.score(logits, scoring).gather(1, ids.long()), renormalize, scale), ids


def _weigh(weights: Tensor, renormalize: bool, scale: float) -> Tensor:
    if renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return weights if scale == 1 else weights * scale


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """MoE experts as two grouped matmuls. The group sizes stay on the device, so nothing syncs."""
    plain = partial(reference.activate, activation=activation)
    gate = silu_and_mul if activation == "silu" else plain
    return reference.grouped_experts(x, w13, w2, weights, ids, gate, grouped_linear, moe_dispatch)


def moe_dispatch(
    x: Tensor, weights: Tensor, ids: Tensor, count: int, experts: reference.Experts
) -> Tensor:
    """Tokens to their experts by ``npu_moe_init_routing_v2``, and back by its inverse."""
    if not len(x):
        return torch.empty_like(x)
    # An older CANN gives only each expert's number of rows. The 310P always gives their ends.
    gives_ends = chips.current() is chips.P310 or chips.has_cann(9, 1)
    rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        ids.int().clamp(min=0),  # padding has the expert -1
        active_num=ids.numel(),
        expert_num=count,
        expert_tokens_num_type=0 if gives_ends else 1,
        expert_tokens_num_flag=True,
        quant_mode=-1,
        active_expert_range=[0, count],
    )
    ends = ends if gives_ends else ends.int().cumsum(0, dtype=torch.int32)
    return torch_npu.npu_moe_token_unpermute(experts(rows, ends.long()), places, weights.float())


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A grouped matmul by ``npu_grouped_matmul``."""
    return torch_npu.npu_grouped_matmul(
        [rows], [weights.mT], group_list=ends, split_item=2, group_type=0
    )[0]


def _rotary_limits(spec: Spec) -> str | None:
    width = spec["rotary_dim"]
    if chips.current() is chips.P310 and width % 16:
        return "needs a rotary dimension that is a multiple of 16 on this chip"
    return None if width < 896 else "needs a rotary dimension below 896"


def _routing_limits(spec: Spec) -> str | None:
    if chips.current() is chips.P310:
        return "does not route in float32 on this chip"
    groups, top_groups = (
        (spec["groups"], spec["top_groups"]) if spec.op == "grouped_topk" else (1, 1)
    )
    in_group = spec["experts"] // groups
    if in_group <= 2 or -(-in_group // 32) * 32 * groups > 2048:
        return "needs groups of 3 experts or more, and 2,048 at most with each padded to 32"
    return None if spec["top_k"] <= min(1024, in_group * top_groups) else "takes no such top-k"


def _expert_limits(spec: Spec) -> str | None:
    fused = spec.op == "fused_experts"
    sizes = (spec["size"], 2 * spec["inner"]) if fused else (spec["rows"], spec["columns"])
    if spec["experts"] > 1024 or max(sizes) >= 65_536:
        return "takes 1,024 experts at most, with sizes below 65,536"
    if chips.current() is chips.P310 and any(size % 16 for size in sizes):
        return "needs sizes that are multiples of 16 on this chip"
    return None


def _dispatch_limits(spec: Spec) -> str | None:
    fits = spec["experts"] < 10_240 and spec["top_k"] <= 512
    return None if fits else "takes the top 512 of 10,240 experts at most"


def load() -> list[Kernel]:
    """Return the kernels that this chip has."""
    chip = chips.current()
    if chip is chips.CAREFUL:
        raise UnavailableError("the careful profile uses no vendor operator")
    half, single = torch.float16, torch.float32
    floats = (half, single, torch.bfloat16) if chip.bfloat16 else (half, single)
    narrowed = (half,) if chip is chips.P310 else floats
    halves = tuple(dtype for dtype in floats if dtype != single)
    # This kernel is torch's own matmul. Choosing it keeps the layer's weight in FRACTAL_NZ.
    matmul = Kernel(
        "linear", reference.linear, (half,), fractal.refusal, disagreement=fractal.disagreement
    )
    return [
        *([matmul] if chip.fractal else []),
        Kernel(
            "attention",
            attention.bind,
            halves,
            attention.refusal,
            disagreement=attention.disagreement,
            extras=() if chip.fractal else ("sinks", "images"),
        ),
        Kernel("latent_attention", mla.bind, halves, mla.refusal),
        *mamba.kernels(),
        *quantization.kernels(halves),
        Kernel("rms_norm", rms_norm, floats),
        Kernel("fused_add_rms_norm", fused_add_rms_norm, floats),
        Kernel("gemma_rms_norm", gemma_rms_norm, floats),
        Kernel("silu_and_mul", silu_and_mul, floats),
        Kernel("rotary_embedding", rotary_embedding, narrowed, _rotary_limits, in_place=True),
        Kernel("topk_routing", topk_routing, (single,), _routing_limits),
        Kernel("grouped_topk", grouped_topk, (single,), _routing_limits),
        Kernel("fused_experts", fused_experts, narrowed, _expert_limits),
        Kernel("moe_dispatch", moe_dispatch, floats, _dispatch_limits),
        Kernel("grouped_linear", grouped_linear, narrowed, _expert_limits),
    ]
