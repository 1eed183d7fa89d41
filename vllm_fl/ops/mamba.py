"""The reference operators for Mamba and linear attention, which carry a state between tokens.

Each takes ``[requests, tokens, ...]`` and the requests' states, and returns its result and the new
states. One token is a direct update. More go in chunks, each a few matmuls.
"""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.tensors import upload

_CHUNK = 64
# A smaller factor adds nothing in float32, and its multiples would be slow, subnormal numbers.
_LEAST_DECAY = -30.0


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A causal convolution. ``weight`` is ``[channels, width]``; the state is the last inputs."""
    tokens = x.shape[1]
    inputs = torch.cat((state.to(x.dtype), x), dim=1)
    wide, taps = inputs.float(), weight.T.float().contiguous()
    y = wide[:, :tokens] * taps[0]
    for tap in range(1, len(taps)):
        y.addcmul_(wide[:, tap : tap + tokens], taps[tap])
    if bias is not None:
        y += bias.float()
    return (F.silu(y) if silu else y).to(x.dtype), inputs[:, tokens:].to(state.dtype)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule: ``S *= exp(decay)``, ``S += beta (value - S key) key'``, ``S query``.

    Keys and queries are scaled to length 1, and queries then by ``key_size ** -0.5``. ``S`` is
    ``[heads, value_size, key_size]``. Several heads may share a key.
    """
    query = unit_length(query) * query.shape[-1] ** -0.5
    return _scan(query, unit_length(key), value, decay, beta.float(), state)


def state_space_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba 2. For each token: ``S *= exp(decay)``, ``S += value key'``, and ``S query``."""
    return _scan(query.float(), key.float(), value, decay, None, state)


def unit_length(x: Tensor) -> Tensor:
    """L2-normalize the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)


def _scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    method = _one_token if value.shape[1] == 1 else _in_chunks
    output, after = method(query, key, value.float(), decay.float(), beta, state.float())
    return output.to(value.dtype), after.to(state.dtype)


def _one_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The update for one token. One matmul reads the large state for both the key and the query."""
    pair = _for_each_head(torch.stack((key[:, 0], query[:, 0]), dim=2), state.shape[1])
    key, query = pair.unbind(2)
    kept, new = decay[:, 0, :, None].exp(), value[:, 0]
    known, output = ((pair @ state.mT) * kept[..., None]).unbind(2)
    if beta is not None:
        new = (new - known) * beta[:, 0, :, None]
    output = output + new * (key * query).sum(dim=-1, keepdim=True)
    return output[:, None], (state * kept[..., None]).addcmul_(new[..., None], key[:, :, None])


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, heads = value.shape[1:3]
    size = min(_CHUNK, 1 << (tokens - 1).bit_length())
    causal, identity, *corners = _masks(size, value.device)

    def chunks(x: Tensor) -> Tensor:
        """Reshape to ``[requests, heads, chunks, size, width]``. Padding changes no state."""
        x = F.pad(x, (0, 0, 0, 0, 0, -tokens % size)) if tokens % size else x
        return x.transpose(1, 2).contiguous().view(len(x), x.shape[2], -1, size, x.shape[3])

    query, key, value = chunks(query), chunks(key), chunks(value)
    so_far = chunks(decay[..., None]).cumsum(dim=3)
    between = _factor(so_far - so_far.mT) * causal
    since_start, until_end = _factor(so_far), _factor(so_far[..., -1:, :] - so_far)
    scores = _for_each_head(query @ key.mT, heads) * between
    query, few_keys = _for_each_head(query, heads) * since_start, key
    key = _for_each_head(few_keys, heads)
    if beta is not None:
        # What a token writes depends on what those before it wrote: a triangular system.
        rate = chunks(beta[..., None])
        overlap = _for_each_head(few_keys @ few_keys.mT, heads) * between
        solved = _invert(rate * overlap, identity, corners) * rate.mT
        value, reach = solved @ value, solved @ (key * since_start)
    key, outputs = key * until_end, []
    for index in range(value.shape[2]):
        new = value[:, :, index]
        if beta is not None:
            new = new - reach[:, :, index] @ state.mT
        outputs.append(query[:, :, index] @ state.mT + scores[:, :, index] @ new)
        state = state * since_start[:, :, index, -1:] + new.mT @ key[:, :, index]
    return torch.cat(outputs, dim=2)[:, :, :tokens].transpose(1, 2), state


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(_LEAST_DECAY, 0).exp()


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads:
        return x
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], *x.shape[2:]).flatten(1, 2)


def _invert(lower: Tensor, identity: Tensor, corners: list[Tensor]) -> Tensor:
    """``(1 + lower) ** -1`` for what lies below the diagonal, by blocks that double.

    An NPU has no triangular solver, and a power series would cancel badly where keys are alike.
    """
    inverse = identity - lower * corners[0]
    for corner in corners[1:]:
        inverse = inverse - inverse @ (lower * corner) @ inverse
    return inverse


@cache
def _masks(size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the causal mask, the identity, and the lower left quarters of blocks of 2, 4, 8..."""
    column = torch.arange(size, device="cpu")
    row, halves = column[:, None], [1 << n for n in range(size.bit_length() - 1)]
    corners = [((row ^ column) // half == 1) & (row > column) for half in halves]
    return upload(torch.stack([row >= column, row == column, *corners]).float(), device).unbind()
