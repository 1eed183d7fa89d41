"""Replacements for the kernels of vLLM's Mamba-style layers. Projections and norms stay vLLM's.

Nothing else reads a state, so only its size has to be vLLM's, and not the order of its axes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.compat import layers as compat
from vllm_fl.layers.mamba.batching import MambaMetadata, StateBatch
from vllm_fl.ops.manager import resolve
from vllm_fl.ops.tensors import put_rows
from vllm_fl.triton_fallbacks.tensors import require


def gated_delta_net(
    self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
) -> None:
    """Replaces ``_forward_core`` of the gated delta net of Qwen3-Next and Qwen3.5."""
    heads, key_heads = core_attn_out.shape[1], self.num_k_heads // self.tp_size
    key_size, value_size = self.head_k_dim, self.head_v_dim
    shape = dict(heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size)
    shape |= dict(overshoots=True) if getattr(self, "beta_scale", 1.0) > 1 else {}
    rule = resolve("gated_delta_rule", mixed_qkv.dtype, **shape)
    convolve = _convolution(self, self.conv1d, self.activation)
    decay = F.softplus(a.float() + self.dt_bias.float()) * -self.A_log.float().exp()
    beta = b.float().sigmoid() * getattr(self, "beta_scale", 1.0)

    def mix(batch: StateBatch) -> Tensor:
        sizes = [key_heads * key_size] * 2 + [heads * value_size]
        query, key, value = convolve(batch, mixed_qkv).split(sizes, dim=-1)
        by_head = (x.unflatten(-1, (key_heads, -1)) for x in (query, key))
        arguments = (
            *by_head,
            value.unflatten(-1, (heads, -1)),
            batch.take(decay),
            batch.take(beta),
        )
        return batch.advance(
            rule, arguments, compat.mamba_states(self)[1], (heads, value_size, key_size)
        )

    fill(core_attn_out, self, mix)


def mamba2(self: Any, projected_states: Tensor, output: Tensor) -> None:
    """Replaces ``MambaMixer2.conv_ssm_forward``."""
    heads, groups = len(self.A), self.n_groups // self.tp_size
    key_size, value_size = self.ssm_state_size, self.head_dim
    shape = dict(heads=heads, key_heads=groups, key_size=key_size, value_size=value_size)
    scan = resolve("state_space_scan", output.dtype, **shape)
    convolve = _convolution(self, self.conv1d, self.activation)
    sizes = [heads * value_size] + [groups * key_size] * 2
    mixed = projected_states[:, -heads - sum(sizes) : -heads]  # a gate may come first
    steps = F.softplus(projected_states[:, -heads:].float() + self.dt_bias.float())

    def mix(batch: StateBatch) -> Tensor:
        x, key, query = convolve(batch, mixed).split(sizes, dim=-1)
        x, step = x.unflatten(-1, (heads, -1)).float(), batch.take(steps)
        by_group = (each.unflatten(-1, (groups, -1)) for each in (query, key))
        arguments = (*by_group, x * step[..., None], step * self.A)
        y = batch.advance(
            scan, arguments, compat.mamba_states(self)[1], (heads, value_size, key_size)
        )
        skipped: Tensor = x * self.D.float()[:, None]
        return (y + skipped).flatten(2).to(output.dtype)

    fill(output, self, mix)


def short_convolution(self: Any, hidden_states: Tensor, output: Tensor) -> None:
    """Replaces ``ShortConv.forward_cuda``, LFM2's gated convolution."""
    before, after, x = self.in_proj(hidden_states)[0].chunk(3, dim=-1)
    convolve, gated = _convolution(self, self.conv, None), before * x
    mixed = gated.new_empty(gated.shape)
    fill(mixed, self, lambda batch: convolve(batch, gated))
    output[: len(mixed)] = self.out_proj(after * mixed)[0]


def _convolution(
    layer: Any, conv: Any, activation: str | None
) -> Callable[[StateBatch, Tensor], Tensor]:
    weight = conv.weight[:, 0]
    (channels, width), silu = weight.shape, compat.is_silu(activation)
    shape = dict(channels=channels, width=width, bias=conv.bias is not None, silu=silu)
    operator = resolve("causal_conv1d", weight.dtype, **shape)

    def convolve(batch: StateBatch, x: Tensor) -> Tensor:
        arguments = (batch.take(x), weight, conv.bias, silu)
        return batch.advance(
            operator, arguments, compat.mamba_states(layer)[0], (width - 1, channels)
        )

    return convolve


def fill(output: Tensor, layer: Any, mix: Callable[[StateBatch], Tensor]) -> None:
    """Run ``mix`` on each ``StateBatch`` of the step, and write the result to that batch's rows."""
    step: MambaMetadata = compat.layer_metadata(layer) or MambaMetadata(
        [], 0
    )  # a warm-up run has none
    if step.on_use:
        step.on_use()
    if step.tokens < len(output):
        output[step.tokens :] = 0
    for batch in step.batches:
        put_rows(output, batch.rows, mix(batch).flatten(0, 1))


def zaya_mix(self: Any, proj: Tensor, positions: Tensor, output: Tensor) -> None:
    """Replaces ``ZayaCCA.mix``: computes the queries, keys and values from the raw projections."""
    heads, key_heads, size = self.num_q_heads, self.num_kv_heads, self.head_dim
    raw, current = proj[:, : self.qk_dim], proj[:, self.qk_dim : self.delayed_offset]
    convolved, delayed = _with_history(
        self,
        lambda x: self.conv_qk_grouped(self.conv_qk_depthwise(x)),
        raw,
        proj[:, self.delayed_offset :],
        self.delayed_init.to(proj.dtype),
    )
    query, key = raw.float().unflatten(1, (-1, size)).split([heads, key_heads], dim=1)
    means = (query.unflatten(1, (key_heads, -1)) + key[:, :, None]) / 2
    residual = torch.cat((means.flatten(1, 2), means.mean(dim=2)), dim=1)
    normed = F.normalize(convolved.unflatten(1, (-1, size)) + residual, dim=-1) * size**0.5
    key_temperature, rotary_emb = self._qk_inputs
    query, key = normed[:, :heads], normed[:, heads:] * key_temperature[:, None]
    rotated = rotary_emb(positions, *(x.flatten(1).to(proj.dtype) for x in (query, key)))
    output.copy_(torch.cat((*rotated, current, delayed), dim=1))


def zaya_mix_with_state(
    self: Any, metadata: MambaMetadata, qk: Tensor, delayed: Tensor, delayed_init: Tensor
) -> tuple[Tensor, Tensor]:
    """Replaces ``ZayaCCA._mix_with_state`` of vLLM 0.35, where the rest is in torch already."""
    return _with_history(self, self._conv, qk, delayed, delayed_init)


def zaya_scale_and_norm(
    self: Any,
    hidden_states: Tensor,
    residual: Tensor,
    norm: Any,
    fp8_rows: int = 0,
    megamoe_layer: str = "",
) -> tuple[Tensor, ...]:
    """Replaces ``ZayaResidualScaling.forward``: returns the norm and the new residual."""
    require(not (fp8_rows or megamoe_layer), "Zaya's FP8 experts")
    added = (hidden_states.float() + self.hidden_states_bias) * self.hidden_states_scale
    total = added + (residual + self.residual_bias) * self.residual_scale
    return norm(total.to(hidden_states.dtype)), total


def _with_history(
    layer: Any, conv: Callable[[Tensor], Tensor], qk: Tensor, delayed: Tensor, delayed_init: Tensor
) -> tuple[Tensor, Tensor]:
    """Convolve the queries and keys, and delay half of each value by one token."""

    def convolve(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat((state.to(x.dtype), x), dim=1)
        return conv(inputs.mT).mT, inputs[:, x.shape[1] :].to(state.dtype)

    def delay(x: Tensor, is_first: bool, state: Tensor) -> tuple[Tensor, Tensor]:
        before = delayed_init.expand_as(state) if is_first else state.to(x.dtype)
        return torch.cat((before, x[:, :-1]), dim=1), x[:, -1:].to(state.dtype)

    def advance(batch: StateBatch) -> Tensor:
        history, last = compat.mamba_states(layer)
        arguments = (batch.take(delayed), batch.sources is None)
        values = batch.advance(delay, arguments, last, (1, delayed.shape[1]))
        mixed = batch.advance(
            convolve, [batch.take(qk)], history, (history[0].numel() // width, width)
        )
        return torch.cat((mixed, values), dim=-1)

    width = qk.shape[1]
    both = qk.new_empty(len(qk), width + delayed.shape[1])
    fill(both, layer, advance)
    return both[:, :width], both[:, width:]
