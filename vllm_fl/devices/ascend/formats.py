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


def allocate_layer(original: Callable[..., Any], size: int, *, device: Any, **options: Any) -> Any:
    return original(size, device=_place(device), **options)


def allocate_buffer(
    original: Callable[..., Any], kv_cache_config: Any, device: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(kv_cache_config, _place(device), *args, **kwargs)


def _place(device: Any) -> Any:
    return torch.device("meta") if chips.current().fractal else device
