"""``Tensor.index_fill_`` for the chips that lack it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.triton_fallbacks.tensors import membership


def index_fill_(
    original: Callable[..., Any], self: Tensor, dim: int, index: Tensor, value: Any
) -> Any:
    if self.device.type != "npu" or chips.current().index_fill:
        return original(self, dim, index, value)
    size, index = self.shape[dim], index.view(1, -1)
    hit = membership(index % size, torch.ones_like(index, dtype=torch.bool), size)
    shape = [1] * self.dim()
    shape[dim] = size
    return self.masked_fill_(hit.view(shape), value)
