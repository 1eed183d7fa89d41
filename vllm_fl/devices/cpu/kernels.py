"""The CPU's ``vendor`` back end."""

from __future__ import annotations

import torch

from vllm_fl.devices.cpu import attention, compiled, experts, linear, quantized
from vllm_fl.ops import Kernel


def load() -> list[Kernel]:
    single = (torch.float32,)
    small = compiled.load("small") or {}
    return [
        *(Kernel(op, function, single, eager_only=True) for op, function in small.items()),
        Kernel("linear", linear.linear, single, linear.limits, ways=linear.WAYS),
        Kernel("fused_experts", experts.fused_experts, single, experts.limits, untimed=True),
        Kernel("grouped_linear", experts.grouped_linear, single, linear.limits, untimed=True),
        Kernel("quantized_linear", quantized.quantized_linear, limits=quantized.limits),
        Kernel(
            "quantized_grouped_linear", quantized.quantized_grouped_linear, limits=quantized.limits
        ),
        Kernel("dequantize", quantized.dequantize, limits=quantized.limits),
        Kernel(
            "attention",
            attention.InPlacePages,
            single,
            lambda spec: compiled.lack(),
            extras=("images",),
        ),
    ]
