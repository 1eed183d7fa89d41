"""Attention on Ascend's operators. A layer that they do not take goes to the torch path."""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from vllm.config import get_current_vllm_config

from vllm_fl._log import info_once
from vllm_fl.compat import attention as compat
from vllm_fl.devices.ascend import chips, pages, verdicts
from vllm_fl.devices.ascend.batches import AscendStep
from vllm_fl.devices.ascend.child import ATTENTION
from vllm_fl.layers.attention import StepBuilder, TorchAttention, TorchAttentionBackend
from vllm_fl.ops.attention import trial as attention_trial
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.policy import Policy


class AscendAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[AscendAttention]:
        return AscendAttention

    @staticmethod
    def get_builder_cls() -> type[AscendStepBuilder]:
        return AscendStepBuilder


class AscendStepBuilder(StepBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AscendStep:
        return AscendStep(**vars(super().build(common_prefix_len, common_attn_metadata)))


class AscendAttention(TorchAttention):
    _allocated: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()
    """What we made for vLLM's meta tensors. Layers that share one of those share this too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self._heads = pages.Heads(self.num_heads, self.scale, self.window)
        self._spec = Spec.of(
            ATTENTION,
            config.model_config.dtype,
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            block_size=config.cache_config.block_size,
        )
        if self.soft_cap is not None or self.slopes is not None:
            self.uses_vendor = _fall_back("its operators take neither soft caps nor ALiBi")
        else:
            self.uses_vendor = _vendor_takes(self._spec)
        self._given: torch.Tensor | None = None
        self._bound: Any = None

    @compat.with_vllm_defaults
    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if kv_cache is not self._given and kv_cache.numel():
            self._bound = None  # free the old one first
            self._given, self._bound = kv_cache, self._bind(kv_cache, query.device)
        step, scales = attn_metadata, (output_scale, output_block_scale)
        if step is None or not self.uses_vendor or any(scale is not None for scale in scales):
            return super().forward(layer, query, key, value, self._bound, step, output, *scales)
        count = len(step.slots)
        if self.owns_cache:
            self._bound.write(step, key[:count], value[:count])
        if count < len(output):
            output[count:] = 0
        self._bound.attend(step, query, self._heads, output)
        return output

    def _bind(self, given: torch.Tensor, device: torch.device) -> Any:
        if self.uses_vendor and not self._is_laid_out_for_vendor(given):
            self.uses_vendor = _fall_back("vLLM laid the KV cache out in another way than asked")
        if not given.is_meta:
            return pages.PlainPages(given) if self.uses_vendor else given
        place = (given.untyped_storage()._cdata, given.storage_offset(), given.shape)
        made = self._allocated.get((place, self.uses_vendor))
        if made is None:
            if self.uses_vendor:
                made = pages.FractalPages(given, device)
            else:
                made = torch.zeros_like(given, device=device)
            self._allocated[place, self.uses_vendor] = made
        return made

    def _is_laid_out_for_vendor(self, given: torch.Tensor) -> bool:
        if given.shape[2] != self._spec["block_size"]:
            return False
        if chips.current().fractal:
            return bool(given.is_meta)
        return bool(given.transpose(1, 2).is_contiguous())


@cache
def _vendor_takes(spec: Spec) -> bool:
    if Policy.read().prefer == "reference":
        return _fall_back("VLLM_FL_PREFER is reference")
    if refusal := pages.refusal(spec):
        return _fall_back(refusal)
    return verdicts.passes(spec, attention_trial.__name__, "vendor")


def _fall_back(reason: str) -> bool:
    info_once(f"Ascend {chips.current().family}: attention runs in plain torch, since {reason}")
    return False
