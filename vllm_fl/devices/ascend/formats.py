"""FRACTAL_NZ, the memory format that the 310P computes in.

A view of an ordinary buffer cannot have it. So there vLLM lays its KV cache out on the meta
device, and the attention layers allocate what that describes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vllm_fl.devices.ascend import chips

ND, FRACTAL_NZ = 2, 29


def allocate_layers(original: Callable[..., Any], self: Any, kv_cache_config: Any) -> Any:
    if not chips.current().fractal:
        return original(self, kv_cache_config)
    buffers: dict[str, torch.Tensor] = {}
    for tensor in kv_cache_config.kv_cache_tensors:
        buffer = torch.empty(tensor.size, dtype=torch.int8, device="meta")
        buffers.update(dict.fromkeys(tensor.shared_by, buffer))
    return buffers


def allocate_buffer(
    original: Callable[..., Any], kv_cache_config: Any, device: Any, *args: Any, **kwargs: Any
) -> Any:
    place = torch.device("meta") if chips.current().fractal else device
    return original(kv_cache_config, place, *args, **kwargs)
