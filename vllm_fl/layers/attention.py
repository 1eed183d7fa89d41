"""Our vLLM attention backend. It calls the ``attention`` kernel that the dispatcher chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from vllm_fl.compat import layers as compat
from vllm_fl.ops import Spec
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.pages import Heads, LayoutError, attend_encoder
from vllm_fl.ops.manager import current
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheSpec


class TorchAttentionBackend(compat.AttentionBackend):
    """The attention backend for devices without vLLM's kernels."""

    accept_output_buffer = True
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the only name that vLLM's enum keeps for plugins

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchAttentionMetadataBuilder]:
        return TorchAttentionMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(  # patchkit: ignore[override] Called up to 0.28.
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(  # patchkit: ignore[override] Called up to 0.28.
        include_num_layers_dimension: bool = False,
    ) -> tuple[int, ...]:
        return (0, 1, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return compat.slot_major_layouts()

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder_only")


class TorchAttentionMetadataBuilder(compat.AttentionMetadataBuilder):
    """Builds a step's attention metadata from CPU-side lengths."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._is_hybrid = bool(vllm_config.model_config.is_hybrid)
        self._has_drafts = vllm_config.speculative_config is not None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionMetadata:
        common = common_attn_metadata
        query_starts, lengths = compat.step_lengths(common, self._has_drafts)
        images = getattr(common, "mm_req_doc_ranges", None)
        if common.causal is False:  # non-causal: treat the whole request as one image
            images = {request: [(0, length - 1)] for request, length in enumerate(lengths)}
        return AttentionMetadata(
            query_starts=query_starts,
            lengths=lengths,
            block_table=common.block_table_tensor,
            block_size=self.kv_cache_spec.block_size,
            slots=common.slot_mapping[: query_starts[-1]].clamp(min=0),
            mm_prefix_range=images,
            has_stale_states=self._is_hybrid,
        )


class BoundCache:
    """Binds the chosen attention kernel to the tensor that is now a layer's KV cache."""

    _allocated: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()
    """The caches allocated for vLLM's meta tensors. Layers that share a tensor share its cache."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._manager = current()
        self._manager.resolve(spec)
        self._given: torch.Tensor | None = None
        self.bound: Any = None

    def require(self, extra: str) -> None:
        """Choose the kernel again, now with one of ``EXTRAS``. The cache must not be in use yet."""
        if (extra, True) not in self._spec.shape:
            shape = dict(self._spec.shape) | {extra: True}
            self._spec, self._given = Spec.of(self._spec.op, self._spec.dtype, **shape), None
            self._manager.resolve(self._spec)

    def pages(self, given: torch.Tensor, device: torch.device) -> Any:
        """Return the kernel's view of this cache tensor, bound anew if the tensor has changed."""
        if given is not self._given and given.numel():
            self.bound = None  # free the old one first
            self._given, self.bound = given, self._bind(given, device)
        return self.bound

    @property
    def spec(self) -> Spec:
        return self._spec

    def _bind(self, given: torch.Tensor, device: torch.device) -> Any:
        if not given.is_meta:
            return self._build(given, device)
        place = (given.untyped_storage()._cdata, given.storage_offset(), given.shape)
        key = (place, self._manager.backend(self._spec))
        pages = self._allocated[key] = self._allocated.get(key) or self._build(given, device)
        return pages

    def _build(self, given: torch.Tensor, device: torch.device) -> Any:
        try:
            return self._manager.resolve(self._spec)(given, device)
        except LayoutError as error:
            return self._manager.withdraw(self._spec, str(error))(given, device)


class TorchAttention(compat.AttentionImpl):
    """The attention implementation: writes a step's keys and values to the cache, and attends."""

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
        sinks = options.pop("sinks", None)
        used = [f"attention with {name}" for name, value in options.items() if value is not None]
        if not TorchAttentionBackend.supports_attn_type(attn_type):
            used.append(f"{attn_type} attention")
        unsupported.refuse(used, current_platform.device_name)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.owns_cache = kv_sharing_target_layer_name is None
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self._heads = Heads(
            num_heads, scale, sliding_window, logits_soft_cap or None, slopes, sinks
        )
        self._cache: BoundCache | None = None
        if attn_type != "decoder":
            return
        config = get_current_vllm_config()
        model = config.model_config
        extras = dict(sinks=sinks is not None, images=model and model.is_mm_prefix_lm)
        spec = Spec.of(
            "attention",
            model.dtype if model else torch.get_default_dtype(),
            heads=num_heads,
            kv_heads=self.num_kv_heads,
            head_size=head_size,
            block_size=config.cache_config.block_size,
            adjusted=self._heads.adjusted,
            **{name: True for name, used in extras.items() if used},
        )
        self._cache = BoundCache(spec)

    @property
    def spec(self) -> Spec | None:
        """The layer's use of the ``attention`` operator; ``None`` for an encoder."""
        return self._cache.spec if self._cache else None

    @property
    def window(self) -> int | None:
        return self._heads.window

    def bind(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> Callable[[AttentionMetadata], bool] | None:
        """Return a quicker ``forward`` on a graph's buffers, if the kernel offers one.

        That call returns whether it has taken the step.
        """
        bind = getattr(self._cache and self._cache.bound, "bind", None)
        return bind(query, key, value, self._heads, output) if bind and self.owns_cache else None

    @compat.with_vllm_defaults
    def forward(  # patchkit: ignore[override] With accept_output_buffer, output is always given.
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            unsupported.refuse(["quantized attention output"], current_platform.device_name)
        # vLLM reveals the value size and bidirectional image ranges only in the first call.
        if self._cache and output.shape[-1] != query.shape[-1]:
            self._cache.require("other_values")
        if self._cache and attn_metadata and attn_metadata.mm_prefix_range:
            self._cache.require("images")
        pages = self._cache.pages(kv_cache, query.device) if self._cache else None
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        count = attn_metadata.query_starts[-1]
        if count < output.shape[0]:
            output[count:] = 0
        if pages is None:
            assert self._cache is None
            attend_encoder(attn_metadata, query, key, value, self._heads, output)
            return output
        if self.owns_cache:
            if count < key.shape[0]:
                key, value = key[:count], value[:count]
            pages.write(attn_metadata, key, value)
        pages.attend(attn_metadata, query, self._heads, output)
        return output
