"""The CPU's ``vendor`` back end."""

from __future__ import annotations

import torch

from vllm_fl.devices.cpu import attention, jit, linear, quantization
from vllm_fl.ops import Kernel


def load() -> list[Kernel]:
    """Return the CPU's kernels."""
    single = (torch.float32,)
    small = jit.load("elementwise") or {}
    return [
        *(Kernel(op, function, single, eager_only=True) for op, function in small.items()),
        Kernel("linear", linear.linear, single, linear.limits, disagreement=linear.disagreement),
        Kernel("fused_experts", linear.fused_experts, single, linear.expert_limits, untimed=True),
        Kernel("grouped_linear", linear.grouped_linear, single, linear.limits, untimed=True),
        Kernel("quantized_linear", quantization.quantized_linear, limits=quantization.limits),
        Kernel(
            "quantized_grouped_linear",
            quantization.quantized_grouped_linear,
            limits=quantization.limits,
        ),
        Kernel("dequantize", quantization.dequantize, limits=quantization.limits),
        Kernel(
            "attention",
            attention.InPlacePages,
            single,
            lambda spec: jit.lack(),
            extras=("images",),
        ),
    ]
