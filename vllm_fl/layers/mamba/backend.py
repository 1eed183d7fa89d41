"""The attention backend for Mamba-style layers. It only builds each step's metadata."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms import current_platform

from vllm_fl.compat import layers as compat
from vllm_fl.layers.mamba import batching, mixers
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheSpec

_CORES = {
    "_forward_core": mixers.gated_delta_net,
    "conv_ssm_forward": mixers.mamba2,
    "forward_cuda": mixers.short_convolution,
    "mix": mixers.zaya_mix,
    "_mix_with_state": mixers.zaya_mix_with_state,
}


class MambaBackend(compat.AttentionBackend):  # patchkit: ignore[abstract] Never built.
    """The backend that replaces vLLM's Mamba, GDN and short-convolution backends."""

    @staticmethod
    def get_name() -> str:
        return "FL_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[MambaMetadataBuilder]:
        return MambaMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class MambaMetadataBuilder(compat.AttentionMetadataBuilder):
    """Builds a step's ``MambaMetadata`` from CPU-side lengths."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        cache = vllm_config.cache_config
        self._block_size = kv_cache_spec.block_size if cache.enable_prefix_caching else None
        self._every_block = compat.caches_every_block(cache)
        drafts = vllm_config.speculative_config
        self._drafts = drafts and batching.DraftStates(drafts.num_speculative_tokens)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> batching.MambaMetadata:
        common = common_attn_metadata
        return batching.plan(
            *compat.step_lengths(common, self._drafts is not None),
            common.block_table_tensor,
            self._block_size,
            self._every_block,
            self._drafts,
        )


def backend_of(self: Any) -> type[MambaBackend]:
    """Replaces a layer's ``get_attn_backend``.

    Refuses a layer whose kernels we have not replaced.
    """
    kind = type(self)
    if not any(getattr(kind, name, None) is core for name, core in _CORES.items()):
        unsupported.refuse([f"the recurrent layer {kind.__name__}"], current_platform.device_name)
    return MambaBackend


def no_checkpoints(self: Any) -> None:
    """Replaces ``get_cache_checkpoint_alignment``: we cache no state from inside a chunk.

    The scheduler then ends a chunk where it wants a state cached.
    """


def leave_states(*args: Any, **kwargs: Any) -> None:
    """Replaces vLLM's copying and zeroing of states, which our layers do not need."""
