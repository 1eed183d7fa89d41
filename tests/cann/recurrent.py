"""The vendor's kernels with a state, token by token, after the formulas in op-plugin's manual.

Where that and the wheel's ``_op_plugin_docs.py`` give different limits, the narrower holds. The
wheel's 8 tokens for the chunked rule are a slip: its own example has 100.
"""

import torch

from cann import ledger
from cann.calls import kernel
from cann.operands import require
from cann.vendor import alike


def _require_tokens(query, key, value, beta, decay, lengths, state):
    alike(query, key, value, beta)
    require(query.dtype == torch.bfloat16 and decay.dtype == torch.float32, "bfloat16, g float32")
    require(query.dim() == 3 and query.shape == key.shape, "query and key are [T, Nk, Dk]")
    require(beta.shape == decay.shape == value.shape[:2], "beta and g are [T, Nv]")
    require(state.shape[1:] == (*value.shape[1:], key.shape[2]), "a state is [Nv, Dv, Dk]")
    require(value.shape[1] % key.shape[1] == 0, "Nk must divide Nv")
    require(lengths.dtype == torch.int32 and lengths.min() > 0, "the lengths are positive int32")
    require(lengths.sum() == len(query) == len(value), "the lengths must add up to T")


def _advance(state, query, key, value, beta, decay):
    """One token of every head. Gives the new state and what the query reads from it."""
    query, key = (x.float().repeat_interleave(len(value) // len(x), 0) for x in (query, key))
    state = state.float() * decay.exp()[:, None, None]
    surprise = value.float() - torch.einsum("hvk,hk->hv", state, key)
    state = state + torch.einsum("h,hv,hk->hvk", beta.float(), surprise, key)
    return state, torch.einsum("hvk,hk->hv", state, query)


@kernel("ttttttftoo", "ChunkGatedDeltaRule")
def chunked_rule(query, key, value, beta, states, lengths, scale, decay):
    _require_tokens(query, key, value, beta, decay, lengths, states)
    require(value.shape[1] <= 64 and key.shape[2] == value.shape[2] == 128, "N <= 64, D = 128")
    require(len(states) == len(lengths), "one state for each request")
    wide = [] if ledger.chip() else [torch.float32]
    require(states.dtype in (torch.bfloat16, *wide), "a float32 state is for the A5")
    require(max(x.float().norm(dim=2).max() for x in (query, key)) < 1.01, "q and k are normalised")
    require(decay.max() <= 0 <= beta.min() and beta.max() <= 1, "g <= 0, and beta is 0 to 1")
    outputs, finals = [], []
    for state, length in zip(states, lengths.tolist(), strict=True):
        for at in range(len(outputs), len(outputs) + length):
            state, read = _advance(state, *(x[at] for x in (query, key, value, beta, decay)))
            outputs.append(read * scale)
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


@kernel("ttttmttt00fo", "RecurrentGatedDeltaRule")
def recurrent_rule(query, key, value, beta, states, lengths, places, decay, scale):
    """Each token leaves its state in the place that it names. A request starts from its first's."""
    _require_tokens(query, key, value, beta, decay, lengths, states)
    require(ledger.chip() == "A2", "it is for the A2 and A3")
    require(states.dtype == torch.bfloat16, "the states are bfloat16")
    require(lengths.max() <= 8 and max(states.shape[1:]) <= 256, "L <= 8, and N and D <= 256")
    require(
        places.dtype == torch.int32 and places.shape == (len(query),), "an int32 for each token"
    )
    require(0 <= places.min() <= places.max() < len(states) >= len(query), "no such state")
    outputs, states = [], states.clone()
    for length in lengths.tolist():
        state = states[places[len(outputs)]]
        for at in range(len(outputs), len(outputs) + length):
            state, read = _advance(state, *(x[at] for x in (query, key, value, beta, decay)))
            states[places[at]] = state
            outputs.append(read * scale)
    return states, torch.stack(outputs)


@kernel("ttmt00000000---ii-io", "FusedCausalConv1d")
def convolution(x, weight, states, starts, longest, residual, mode):
    """It ignores a bias and an activation."""
    alike(x, weight, states)
    require(not ledger.chip() and x.dtype != torch.float32, "half precision, on the A5")
    require(x.dim() == 2 and not (residual or mode), "the stand-in takes only the plain, 2-D form")
    require(x.shape[1] % 128 == 0 and x.shape[1] <= 16384, "dim <= 16384, aligned to 128")
    require(weight.shape == (3, x.shape[1]) and weight.is_contiguous(), "a dense [3, dim]")
    require(states.shape == (len(starts) - 1, 2, x.shape[1]) and len(states) <= 256, "[B, 2, dim]")
    require(starts.dtype == torch.int32 and starts[-1] == len(x), "int32 starts that cover x")
    require(longest == starts.diff().max(), "max_query_len is the longest request's")
    outputs, finals = [], []
    for state, rows in zip(states, x.split(starts.diff().tolist()), strict=True):
        for row in rows:
            window = torch.cat((state, row[None]))
            outputs.append((window.float() * weight).sum(0))
            state = window[1:]
        finals.append(state)
    return torch.stack(finals), torch.stack(outputs)
