"""Adapters for torch_npu's linear attention and causal convolution kernels."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.ops import mamba as reference
from vllm_fl.ops.kernel import Kernel, Spec


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. Before the A5, the kernels take only a bfloat16 state.

    A prefill rounds a wider state once. Decoding would round it at every token, so torch decodes.
    """
    requests, tokens = value.shape[:2]
    is_a5 = chips.current() is chips.A5
    if tokens == 1 and (is_a5 or state.dtype != torch.bfloat16):
        return reference.gated_delta_rule(query, key, value, decay, beta, state)
    q, k, v, rate = (
        x.to(torch.bfloat16).flatten(0, 1).contiguous()
        for x in (reference.unit_length(query), reference.unit_length(key), value, beta)
    )
    g, scale = decay.float().flatten(0, 1).contiguous(), query.shape[-1] ** -0.5
    lengths = torch.full((requests,), tokens, dtype=torch.int32, device=value.device)
    if tokens == 1:
        after = state.contiguous()
        places = torch.arange(requests, dtype=torch.int32, device=value.device)
        output = torch_npu.npu_recurrent_gated_delta_rule(
            q, k, v, after, beta=rate, scale=scale, actual_seq_lengths=lengths,
            ssm_state_indices=places, g=g,
        )  # fmt: skip
    else:
        before = state.to(torch.float32 if is_a5 else torch.bfloat16).contiguous()
        output, after = torch_npu.npu_chunk_gated_delta_rule(
            q, k, v, beta=rate, initial_state=before, actual_seq_lengths=lengths, scale=scale, g=g
        )
    return output.view(value.shape), after.to(state.dtype)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The causal convolution by ``npu_fused_causal_conv1d``."""
    requests, tokens = x.shape[:2]
    if requests > 256:
        return reference.causal_conv1d(x, weight, bias, silu, state)
    after = state.to(x.dtype).contiguous()
    starts = torch.arange(0, requests * tokens + 1, tokens, dtype=torch.int32, device=x.device)
    y = torch_npu.npu_fused_causal_conv1d(
        x.flatten(0, 1), weight.T.contiguous(), after, query_start_loc=starts, max_query_len=tokens
    )
    return y.view(x.shape), after.to(state.dtype)


def _delta_limits(spec: Spec) -> str | None:
    if not chips.current().bfloat16:
        return "has no gated delta rule on this chip"
    if not hasattr(torch_npu, "npu_chunk_gated_delta_rule"):
        return "needs a newer torch_npu"
    if (spec["key_size"], spec["value_size"]) != (128, 128) or spec["heads"] > 64:
        return "takes 64 heads at most, whose keys and values have the size 128"
    return None


def _convolution_limits(spec: Spec) -> str | None:
    if chips.current() is not chips.A5:
        return "has a causal convolution only on the A5"
    if not hasattr(torch_npu, "npu_fused_causal_conv1d"):
        return "needs a newer torch_npu"
    if spec["width"] != 3 or spec["bias"] or spec["silu"]:
        return "takes a width of 3, and neither a bias nor an activation"
    if spec["channels"] % 128 or spec["channels"] > 16_384:
        return "takes up to 16,384 channels in steps of 128"
    return None


def kernels() -> list[Kernel]:
    """Return these kernels with their limits."""
    return [
        Kernel("gated_delta_rule", gated_delta_rule, (torch.bfloat16,), _delta_limits),
        Kernel(
            "causal_conv1d", causal_conv1d, (torch.float16, torch.bfloat16), _convolution_limits
        ),
    ]
