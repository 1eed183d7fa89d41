"""Tests the NPU's integer arithmetic for positions and cache slots against the CPU's.

vllm-ascend moved it off the 310P after a short copy changed the element behind it. A wrong
position or slot raises nothing: the model just answers wrongly.
"""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_fl.ops.kernel import Spec

SPECS = [Spec.of("integers", dtype) for dtype in (torch.int32, torch.int64, torch.float32)]
WRONG_VALUE = "spoils"
"""The start of the message for a wrong value. Any other failure raises by itself."""


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Return what the device gets wrong, or ``None``. For float32 it tests ``index_add_``."""
    if spec.dtype.is_floating_point:
        places = torch.tensor([5, 0, 5, 150_000, 5], device="cpu")
        counts = torch.zeros(150_001, dtype=spec.dtype, device=device)
        counts.index_add_(0, places.to(device), counts.new_ones(len(places)))
        return None if counts.cpu().long().equal(places.bincount()) else "counts wrongly"
    # The values are odd and too large for float32 to hold exactly, like a large cache's slots.
    values = torch.arange(2**24 + 1, 2**24 + 81, 2, dtype=spec.dtype, device="cpu")
    for count in (1, 3, 9, 33):
        expected, found = _work(values, count), _work(values.to(device), count)
        for name in expected:
            if not found[name].cpu().equal(expected[name]):
                return f"{WRONG_VALUE} {name}"
    return None


def _work(values: Tensor, count: int) -> dict[str, Tensor]:
    part = values[:count]
    copied = values.clone()
    copied[1 : count + 1] = part
    return {
        "a copy into a slice": copied,
        "a sum": part + values[1 : count + 1],
        "a product": (part - 2**24) * 2**18 + 1,
        "a product with a mask": part * (part > 2**24 + 1),
        "a quotient": (part - 2**24 + 2**20) // 128,
        "a remainder": (part - 2**24 + 2**20) % 128,
    }
