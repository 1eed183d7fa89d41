"""The ``flagos`` back end: adapters for FlagGems' fused Triton kernels."""

from __future__ import annotations

import importlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from vllm_fl.ops.backends.reference import score
from vllm_fl.ops.kernel import Kernel, Spec, UnavailableError

_OLDEST, _TESTED = 5, "5.0.2"


@cache
def _import() -> Any:
    try:
        with suppress(metadata.PackageNotFoundError):  # first, since an old one may not import
            _require_new(metadata.version("flag_gems"))
        module = importlib.import_module("flag_gems")
        _require_new(module.__version__)
        return module
    except UnavailableError as error:
        return error
    except Exception as error:  # with no device it raises RuntimeError, not ImportError
        if isinstance(error, ModuleNotFoundError) and error.name == "flag_gems":
            return UnavailableError("FlagGems is not installed")
        return UnavailableError(f"FlagGems cannot be imported ({type(error).__name__}: {error})")


def _require_new(found: str) -> None:
    if Version(found).major < _OLDEST:
        raise UnavailableError(
            f"FlagGems {found} is too old: vllm-fl needs {_OLDEST}.0 or later "
            f"(pip install --no-deps flag-gems=={_TESTED})"
        )


def gems() -> Any:
    """Return the ``flag_gems`` module. Raises ``UnavailableError`` if it is missing or too old."""
    if isinstance(module := _import(), UnavailableError):
        raise module
    return module


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """FlagGems' RMS norm."""
    return gems().rms_norm_forward(x, weight.shape, weight, eps)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """FlagGems' residual add and RMS norm, which works in place."""
    return gems().fused_add_rms_norm(x, residual, weight.shape, weight, eps)


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's RMS norm, by FlagGems' plain one."""
    return rms_norm(x, 1 + weight.float(), eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """FlagGems' SiLU gate."""
    return gems().silu_and_mul(*x.chunk(2, dim=-1))


def gelu_and_mul(x: Tensor, approximate: str) -> Tensor:
    """FlagGems' GELU gate."""
    return gems().gelu_and_mul(*x.chunk(2, dim=-1), approximate)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, neox: bool
) -> tuple[Tensor, Tensor]:
    """FlagGems' RoPE, for whole heads."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    return gems().apply_rotary_pos_emb(query, key, cos, sin, positions, not neox)


def topk_routing(
    logits: Tensor, bias: Tensor | None, top_k: int, scoring: str, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """FlagGems' ``topk_softmax``, or for other scorings its grouped kernel on one group."""
    if bias is not None or scoring != "softmax":
        bias = logits.new_zeros(logits.shape[1]) if bias is None else bias
        return grouped_topk(logits, bias, top_k, scoring, renormalize, scale, 1, 1)
    weights = logits.new_empty(logits.shape[0], top_k)
    ids, source_rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    gems().topk_softmax(weights, ids, source_rows, logits.contiguous(), renormalize)
    return (weights if scale == 1 else weights * scale), ids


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
    """FlagGems' grouped top-k routing."""
    # Scored here: FlagGems' own sigmoid is four more launches, and loses the small scores.
    scores = score(logits, scoring).contiguous()
    weights, ids = gems().grouped_topk(scores, groups, top_groups, top_k, renormalize, scale, bias)
    return weights, ids


def fused_experts(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """FlagGems' MoE kernel."""
    return gems().outplace_fused_experts(x.contiguous(), w13, w2, weights, ids.clamp(min=0))


def _whole_head(spec: Spec) -> str | None:
    return None if spec["rotary_dim"] == spec["head_size"] else "rotates whole heads only"


def _plain_limits(spec: Spec) -> str | None:
    if spec["biased"] or spec["scoring"] != "softmax":
        return _power_of_two(spec)
    return None if spec["top_k"] <= 32 and spec["experts"] <= 1024 else "takes top 32 of 1,024"


def _grouped_limits(spec: Spec) -> str | None:
    if not spec["biased"]:
        return "ranks groups only as biased routers do"
    return "takes 32 groups at most" if spec["groups"] > 32 else _power_of_two(spec)


def _power_of_two(spec: Spec) -> str | None:
    return None if spec["top_k"] in (1, 2, 4, 8, 16, 32) else "needs a top_k that is a power of 2"


def _silu_only(spec: Spec) -> str | None:
    return None if spec["activation"] == "silu" else "has SiLU experts only"


def load() -> list[Kernel]:
    """Return these kernels. Raises ``UnavailableError`` without FlagGems."""
    gems()
    return [
        Kernel("rms_norm", rms_norm),
        Kernel("fused_add_rms_norm", fused_add_rms_norm, in_place=True),
        Kernel("gemma_rms_norm", gemma_rms_norm),
        Kernel("silu_and_mul", silu_and_mul),
        Kernel("gelu_and_mul", gelu_and_mul),
        Kernel("rotary_embedding", rotary_embedding, limits=_whole_head),
        Kernel("topk_routing", topk_routing, (torch.float32,), _plain_limits),
        Kernel("grouped_topk", grouped_topk, (torch.float32,), _grouped_limits),
        Kernel("fused_experts", fused_experts, limits=_silu_only),
    ]
