"""Multi-head latent attention (MLA) and its sparse indexer, behind vLLM's interfaces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

from vllm_fl.compat import layers as compat
from vllm_fl.layers import quantization
from vllm_fl.layers.attention import BoundCache, TorchAttentionBackend
from vllm_fl.ops import Spec
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion
from vllm_fl.ops.attention.pages import Heads, SlotCache
from vllm_fl.ops.manager import current
from vllm_fl.ops.tensors import put_rows, take_rows
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PROFILED = "fl_profiled_step"


class MLABackend(TorchAttentionBackend):
    """The MLA backend for devices without vLLM's kernels."""

    @staticmethod
    def get_impl_cls() -> Any:
        return MLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_kv_cache_shape(  # patchkit: ignore[override] Called up to 0.28.
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (num_blocks, block_size, head_size)

    @staticmethod
    def get_kv_cache_stride_order(  # patchkit: ignore[override] Called up to 0.28.
        include_num_layers_dimension: bool = False,
    ) -> tuple[int, ...]:
        return (0, 1, 2, 3) if include_num_layers_dimension else (0, 1, 2)


class MLAImpl(compat.AttentionImpl):
    """The MLA implementation. It writes the cache and attends in one call."""

    supports_dense_mha_prefill = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **options: Any,
    ) -> None:
        self._weight = quantization.weight_reader(options.pop("kv_b_proj"))
        rank, key_size = options.pop("kv_lora_rank"), options.pop("qk_nope_head_dim")
        self._sizes = [key_size, options.pop("v_head_dim")]
        for name in ("q_lora_rank", "qk_rope_head_dim", "qk_head_dim"):
            options.pop(name)
        self._heads = Heads(num_heads, scale, sliding_window, sinks=options.pop("sinks", None))
        config = get_current_vllm_config()
        self._longest = config.model_config.max_model_len
        buffer = options.pop("topk_indices_buffer", None)
        self.is_sparse = buffer is not None
        if self.is_sparse:
            self._heads.chosen = buffer[:, : config.model_config.hf_text_config.index_topk]
            options.pop("index_group_builder", None)
            indexer = options.pop("indexer")  # none where a layer repeats an earlier one's choice
            if indexer is not None and not indexer.forward.__module__.startswith("vllm_fl."):
                unsupported.refuse(["this kind of sparse attention"], current_platform.device_name)
        used = [f"MLA with {name}" for name, value in options.items() if value is not None]
        unsupported.refuse(used, current_platform.device_name)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype = kv_cache_dtype
        self.owns_cache = kv_sharing_target_layer_name is None
        shape = dict(heads=num_heads, rank=rank, rope_size=head_size - rank, key_size=key_size)
        shape |= dict(value_size=self._sizes[1], block_size=config.cache_config.block_size)
        shape |= dict(sinks=True) if self._heads.sinks is not None else {}
        shape |= dict(sparse=True) if self.is_sparse else {}
        self._cache = BoundCache(Spec.of("latent_attention", config.model_config.dtype, **shape))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttentionMetadata | None,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        pages = self._cache.pages(kv_cache, query.device)
        by_token = output.view(len(output), self.num_heads, -1)
        if attn_metadata is None:  # a warm-up run
            if pages is None and current_platform.fl_device.memory_is_profiled:
                self._profile(query, by_token)
            return output.zero_()
        count = len(attn_metadata.slots)
        if count < len(output):
            output[count:] = 0
        if self.owns_cache:
            pages.write(attn_metadata, key[:count], value[:count])
        pages.attend(attn_metadata, query, self._expansion(), self._heads, by_token)
        return output

    def _expansion(self) -> Expansion:
        # From the weight itself at each step, so that an update leaves nothing stale.
        by_head = self._weight().unflatten(0, (self.num_heads, -1))
        return Expansion(*by_head.split(self._sizes, dim=1))

    def _profile(self, query: Tensor, output: Tensor) -> None:
        """Prefill the end of the longest context, so that vLLM's profiling run sees that memory.

        The KV cache does not exist yet, so one block stands for all. One layer is enough, but what
        it has planned is held to the end of the run, as in a real step.
        """
        held = vars(get_forward_context())
        if _PROFILED in held:
            return
        spec, length = self._cache.spec, self._longest
        tokens, block_size = min(len(query), length), spec["block_size"]
        table = query.new_zeros(1, -(-length // block_size), dtype=torch.int32)
        slots = query.new_zeros(tokens, dtype=torch.int64)
        step = held[_PROFILED] = AttentionMetadata([0, tokens], [length], table, block_size, slots)
        pages = current().resolve(spec)(
            query.new_zeros(1, block_size, self.head_size), query.device
        )
        pages.attend(step, query, self._expansion(), replace(self._heads, chosen=None), output)

    def record_logical_topk_ready(self) -> None:
        """Do nothing: the indexer runs on the same stream, so there is nothing to wait for."""

    def do_kv_cache_update(self, *args: Any, **kwargs: Any) -> None:
        pass


def forward_impl(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces ``MLAAttention.forward_impl``: hands the whole batch to our backend.

    vLLM would split the batch for its own kernels.
    """
    output: Tensor = self.impl.forward(self, *args, **kwargs)
    return output


def keep_weights(self: Any, act_dtype: torch.dtype | None = None) -> None:
    """Replaces ``MLAAttention.process_weights_after_loading``: we read ``kv_b_proj`` as it is."""


def no_prefill_backend(vllm_config: VllmConfig) -> Any:
    """Replaces ``get_mla_prefill_backend``: our implementation does its own prefills."""
    return lambda **sizes: None


_HEADS_AT_ONCE = 8  # bounds the memory of the scores


def init_indexer_cache(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Hook for the indexer cache's constructor: keeps the keys in the model's dtype, not in FP8."""
    original(self, *args, **kwargs)
    model = get_current_vllm_config().model_config
    self.head_dim, self.dtype = model.hf_text_config.index_head_dim, model.dtype


def indexer_backend(self: Any) -> type[MLABackend]:
    """Replaces the indexer cache's ``get_attn_backend``."""
    return MLABackend


def init_indexer_projections(
    original: Callable[..., None], indexer: Any, hidden_size: int, quant_config: Any, prefix: str
) -> None:
    """Hook for ``init_indexer_wk_weights_proj``: builds the two layers, and does not fuse them.

    vLLM would keep ``wk`` quantized only for its own FP8 method.
    """
    from vllm.model_executor.layers.linear import ReplicatedLinear

    layer = partial(ReplicatedLinear, hidden_size, bias=False)
    indexer.wk = layer(indexer.head_dim, quant_config=quant_config, prefix=f"{prefix}.wk")
    indexer.weights_proj = layer(indexer.n_head, prefix=f"{prefix}.weights_proj")


def indexer_forward(
    self: Any, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any
) -> None:
    """Replaces ``Indexer.forward``: writes each token's top-k positions to the shared buffer.

    This is the indexer of DeepSeek's sparse attention. It scores in float32, where vLLM's own
    kernels take FP8.
    """
    step: AttentionMetadata | None = (get_forward_context().attn_metadata or {}).get(
        self.k_cache.prefix
    )
    if step is None:  # a warm-up run
        return
    query = self.wq_b(qr)[0].view(-1, self.n_head, self.head_dim)
    # init_indexer_projections has added wk and weights_proj.
    key = self.k_norm(self.wk(hidden_states)[0])[:, None]  # patchkit: ignore[attribute]
    weights = self.weights_proj(hidden_states)[0].float()  # patchkit: ignore[attribute]
    rope, count = self.rope_dim, len(step.slots)
    turned_query, turned_key = rotary_emb(positions, query[..., :rope], key[..., :rope])
    query = torch.cat((turned_query, query[..., rope:]), dim=-1).float()
    cache = SlotCache(self.k_cache.kv_cache[:, None])
    cache.write(step, turned_key[:count], key[:count, :, rope:])

    for call in step.calls(None):
        requests, length = call.slots.shape
        if length <= self.topk_tokens:  # all are chosen
            continue
        keys = cache.rows(call.slots).float().mT
        queries, shares = (
            take_rows(x, call.tokens).unflatten(0, (requests, -1)) for x in (query, weights)
        )
        merit = keys.new_zeros(requests, call.queries, length)
        for some, share in zip(
            queries.split(_HEADS_AT_ONCE, 2), shares.split(_HEADS_AT_ONCE, 2), strict=True
        ):
            merit += (share[:, :, None] @ (some @ keys).relu())[:, :, 0]
        if call.visible is not None:
            merit.masked_fill_(~call.visible[:, 0], -torch.inf)
        chosen = merit.flatten(0, 1).topk(self.topk_tokens).indices.int()
        put_rows(self.topk_indices_buffer[:, : self.topk_tokens], call.tokens, chosen)
