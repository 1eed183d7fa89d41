"""The CPU's ``vendor`` back end."""

from __future__ import annotations

import torch

from vllm_fl.devices.cpu import attention, compiled, linear
from vllm_fl.ops import Kernel


def load() -> list[Kernel]:
    single = (torch.float32,)
    return [
        Kernel("linear", linear.linear, single, linear.limits),
        Kernel(
            "attention",
            attention.InPlacePages,
            single,
            lambda spec: compiled.lack(),
            extras=("images",),
        ),
    ]
