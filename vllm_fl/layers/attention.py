"""vLLM's attention interface over plain torch operators."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from vllm.platforms import current_platform

from vllm_fl.compat import attention as compat
from vllm_fl.compat import unsupported
from vllm_fl.ops.attention.cache import SlotCache
from vllm_fl.ops.attention.plan import Call, Step, put_rows


class TorchAttentionBackend(compat.AttentionBackend):
    accept_output_buffer = True
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the only name that vLLM's enum keeps for plugins

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (0, 1, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return compat.slot_major_layouts()

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class StepBuilder(compat.AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        query_starts = common.query_start_loc_cpu[: common.num_reqs + 1].tolist()
        return Step(
            query_starts=query_starts,
            lengths=compat.host_sequence_lengths(common)[: common.num_reqs].tolist(),
            block_table=common.block_table_tensor,
            block_size=self.kv_cache_spec.block_size,
            slots=common.slot_mapping[: query_starts[-1]].clamp(min=0),
        )


class TorchAttention(compat.AttentionImpl):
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
        used = [f"attention with {name}" for name, value in options.items() if value is not None]
        if attn_type != "decoder":
            used.append(f"{attn_type} attention")
        unsupported.refuse(used, current_platform.device_name)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.soft_cap = logits_soft_cap or None
        self.slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self.owns_cache = kv_sharing_target_layer_name is None
        self._cache: SlotCache | None = None

    @compat.with_vllm_defaults
    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            unsupported.refuse(["quantized attention output"], current_platform.device_name)
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        if self._cache is None or self._cache.tensor is not kv_cache:
            self._cache = SlotCache(kv_cache)
        count = attn_metadata.slots.shape[0]
        if count < output.shape[0]:
            key, value = key[:count], value[:count]
            output[count:] = 0
        if self.owns_cache:
            self._cache.write(attn_metadata, key, value)
        self._attend_to_step(query, self._cache, attn_metadata, output)
        return output

    def _attend_to_step(
        self, query: torch.Tensor, cache: SlotCache, step: Step, output: torch.Tensor
    ) -> None:
        calls = step.calls(self.window)
        if len(calls) == 1 and calls[0].slots.shape[0] * calls[0].queries == output.shape[0]:
            output.copy_(self._attend(query, cache, calls[0]))
            return
        for call in calls:
            put_rows(output, call.tokens, self._attend(query[call.tokens], cache, call))

    def _attend(self, query: torch.Tensor, cache: SlotCache, call: Call) -> torch.Tensor:
        key, value = cache.read(call.slots)
        requests, _, queries, _ = call.distance.shape
        if self.soft_cap is None and self.slopes is None and queries == 1:
            # The heads that share a key head become its queries, so keys are read once.
            grouped = query.view(requests, self.num_kv_heads, -1, self.head_size)
            visible = call.visible
            if visible is not None:  # an NPU's kernel wants a row of the mask for each query
                visible = visible.expand(-1, -1, grouped.shape[2], -1)
            result = F.scaled_dot_product_attention(grouped, key, value, visible, scale=self.scale)
            return result.flatten(1, 2)
        query = query.unflatten(0, (requests, queries)).transpose(1, 2)
        if self.soft_cap is None and self.slopes is None:
            result = F.scaled_dot_product_attention(
                query, key, value, call.visible, scale=self.scale, enable_gqa=True
            )
        else:
            result = self._attend_with_adjusted_scores(query, key, value, call)
        return result.transpose(1, 2).flatten(0, 1)

    def _attend_with_adjusted_scores(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: Call
    ) -> torch.Tensor:
        grouped = query.unflatten(1, (self.num_kv_heads, -1)).float()
        scores = (grouped @ key[:, :, None].mT.float()).flatten(1, 2) * self.scale
        scores = self._adjust(scores, call.distance)
        if call.visible is not None:
            scores.masked_fill_(~call.visible, -torch.inf)
        weights = scores.softmax(dim=-1).to(value.dtype).unflatten(1, (self.num_kv_heads, -1))
        return (weights @ value[:, :, None]).flatten(1, 2)

    def _adjust(self, scores: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.slopes is not None:
            self.slopes = self.slopes.to(scores.device)
            scores -= self.slopes[:, None, None] * distance
        return scores
