"""The parts of vLLM's attention, MoE, Mamba and norm layers that differ between releases."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import CacheConfig
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata

try:
    from vllm.v1.attention.backend import (
        AttentionBackend,
        AttentionCGSupport,
        AttentionImpl,
        AttentionMetadataBuilder,
    )
except ImportError:
    from vllm.attention.backends.abstract import AttentionBackend, AttentionImpl
    from vllm.v1.attention.backends.utils import AttentionCGSupport, AttentionMetadataBuilder


__all__ = ["AttentionBackend", "AttentionCGSupport", "AttentionImpl", "AttentionMetadataBuilder"]


def step_lengths(
    common: CommonAttentionMetadata, has_drafts: bool = False
) -> tuple[list[int], list[int]]:
    """Return where each request's queries start, and its sequence length, if possible without sync.

    The runner's CPU copy may count rejected draft tokens, so speculative decoding syncs. The upper
    bound is the second choice, since some releases do not update it when they split requests for
    chunked attention.
    """
    names = () if has_drafts else ("_seq_lens_cpu", "seq_lens_cpu_upper_bound")
    copies = (getattr(common, name, None) for name in names)
    lengths = next((each for each in copies if each is not None), common.seq_lens)
    starts = common.query_start_loc_cpu[: common.num_reqs + 1]
    return starts.tolist(), lengths.cpu()[: common.num_reqs].tolist()


def slot_major_layouts() -> tuple[Any, ...]:
    """Return the KV cache layout with a token's heads side by side, if the release has layouts."""
    try:
        from vllm.v1.kv_cache_interface import KVCacheLayout
    except ImportError:
        return ()
    return (KVCacheLayout.LBNHC,)


def with_vllm_defaults(forward: Any) -> Any:
    """Give our ``forward`` the default arguments of vLLM's. Older releases may omit ``output``."""
    parameters = inspect.signature(AttentionImpl.forward).parameters.values()
    forward.__defaults__ = tuple(p.default for p in parameters if p.default is not p.empty)
    return forward


def sharded_norms() -> dict[str, Any]:
    """Return the Transformers backend's tensor-parallel norms, by the name of their base class."""
    try:
        from vllm.model_executor.models.transformers.fusers.rms_norm import (
            TPAwareGemmaRMSNorm,
            TPAwareRMSNorm,
        )
    except ImportError:
        return {}
    return {"RMSNorm": TPAwareRMSNorm, "GemmaRMSNorm": TPAwareGemmaRMSNorm}


def batch_invariant() -> bool:
    """Whether ``VLLM_BATCH_INVARIANT`` is on, as vLLM reads it."""
    try:
        from vllm.model_executor.layers.batch_invariant import vllm_is_batch_invariant
    except ImportError:
        from vllm import envs

        return bool(envs.VLLM_BATCH_INVARIANT)
    return bool(vllm_is_batch_invariant())


def routing(layer: Any, x: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return a MoE layer's top-k weights and local expert ids. Older releases leave routing to us.

    An expert on another rank has the id -1 and the weight 0. Under data parallelism vLLM has
    already gathered every engine's tokens into ``x``.
    """
    if "topk_ids" in arguments:
        weights, ids = arguments["topk_weights"], arguments["topk_ids"]
    else:
        router = arguments.get("router", layer)
        weights, ids, *_ = router.select_experts(
            hidden_states=x, router_logits=arguments["router_logits"]
        )
    if (local := layer.expert_map) is None:
        return weights, ids
    found = local.index_select(0, ids.flatten().clamp(min=0)).view_as(ids)
    ids = found.masked_fill(ids < 0, -1)
    return weights.masked_fill(ids < 0, 0), ids


def mamba_states(layer: Any) -> Sequence[Tensor]:
    """Return a Mamba layer's state tensors. Older releases keep one set for each pipeline stage."""
    cache = layer.kv_cache
    found: Sequence[Tensor] = cache if isinstance(cache[0], Tensor) else cache[0]
    return found


def layer_metadata(layer: Any) -> Any:
    """Return a layer's attention metadata for this step, or ``None`` in a profiling run."""
    return (get_forward_context().attn_metadata or {}).get(layer.prefix)


def caches_every_block(cache_config: CacheConfig) -> bool:
    """Whether the prefix cache expects a Mamba state at the end of every block (mode ``all``)."""
    if hasattr(cache_config, "mamba_cache_mode"):
        return bool(cache_config.mamba_cache_mode == "all")
    from vllm.v1.attention.backends import utils

    return not hasattr(utils, "mamba_get_block_table_tensor")


def is_silu(activation: str | None) -> bool:
    """Whether a convolution's activation is SiLU and not ``None``. Any other is refused."""
    if activation not in (None, "silu", "swish"):
        unsupported.refuse([f"a convolution with {activation}"], current_platform.device_name)
    return activation is not None
