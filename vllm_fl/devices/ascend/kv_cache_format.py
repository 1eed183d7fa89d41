"""Allocates the 310P's KV cache in FRACTAL_NZ, the memory format that the chip computes in.

A view of an ordinary buffer cannot have that format. So vLLM lays its KV cache out on the meta
device, and the attention layers allocate what that describes. Mamba states share that memory with
the keys, so a hybrid model keeps vLLM's own cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from vllm_fl import _patching
from vllm_fl.devices.ascend import chips

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

ND, FRACTAL_NZ = 2, 29

_has_states = False


def note_model(model_config: ModelConfig) -> None:
    """Record whether the model has Mamba states, and require the patches that its cache needs."""
    global _has_states
    _has_states = bool(model_config and (model_config.is_hybrid or model_config.is_attention_free))
    if model_config and has_fractal_cache():
        _patching.require("a FRACTAL_NZ cache")


def has_fractal_cache() -> bool:
    """Whether this worker's KV cache is in FRACTAL_NZ."""
    return chips.current().fractal and not _has_states


def allocate_layer(original: Callable[..., Any], size: int, *, device: Any, **options: Any) -> Any:
    """Hook for the ``torch.zeros`` that allocates a layer's KV cache, up to vLLM 0.28."""
    return original(size, device=_place(device), **options)


def allocate_buffer(
    original: Callable[..., Any],
    kv_cache_config: KVCacheConfig,
    device: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hook for ``allocate_kv_cache``, from vLLM 0.29."""
    return original(kv_cache_config, _place(device), *args, **kwargs)


def _place(device: Any) -> Any:
    return torch.device("meta") if has_fractal_cache() else device
