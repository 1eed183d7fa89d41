"""The exact GELU. Before the A5, torch_npu gives the tanh approximation in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.devices.ascend import chips


def gelu(original: Callable[..., Any], input: Tensor, **options: Any) -> Any:
    """The two differ by 0.0005 at most, so half precision keeps the single kernel."""
    is_exact = options in ({}, {"approximate": "none"}) and input.dtype == torch.float32
    if is_exact and input.device.type == "npu" and chips.current() is not chips.A5:
        return input * 0.5 * (1 + torch.erf(input * 0.5**0.5))
    return original(input, **options)
