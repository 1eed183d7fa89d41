"""Fallbacks for the kernels that prepare a step's inputs and record its results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_fl.triton_fallbacks.launch import kernel_arguments
from vllm_fl.triton_fallbacks.tensors import (
    add_at,
    assign_where,
    gather,
    row_numbers,
    scatter_where,
    segments,
)


@kernel_arguments(
    ignored="next_prefill_tokens_stride num_lookahead all_token_ids_stride block_size "
    "lookahead_block"
)
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copy the scheduled prompt tokens into the batch."""
    starts = query_start_loc[: idx_mapping.shape[0] + 1]
    computed, prefill = num_computed_tokens[idx_mapping], prefill_lens[idx_mapping]
    prefilling = computed < prefill
    batch, offset, real = segments(starts, input_ids.shape[0])
    tokens = gather(all_token_ids, idx_mapping[batch], computed[batch] + offset)
    assign_where(input_ids, real & prefilling[batch], tokens)

    lookahead = torch.atleast_2d(next_prefill_tokens)
    ahead = torch.arange(lookahead.shape[0], device=starts.device)[:, None]
    positions = computed + starts.diff() + ahead
    upcoming = torch.where(positions < prefill, gather(all_token_ids, idx_mapping, positions), 0)
    lookahead[:, idx_mapping] = torch.where(prefilling, upcoming, lookahead[:, idx_mapping])


@kernel_arguments(ignored="max_num_reqs block_size")
def prepare_pos_seq_lens(
    pos: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Compute positions and sequence lengths."""
    count = idx_mapping.shape[0]
    starts, computed = query_start_loc[: count + 1], num_computed_tokens[idx_mapping]
    seq_lens[:count] = computed + starts.diff()
    seq_lens[count:] = 0
    batch, offset, real = segments(starts, pos.shape[0])
    assign_where(pos, real, computed[batch] + offset)


@kernel_arguments(ignored="draft_tokens_stride block_size")
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    logits_indices: Tensor,
    num_new_sampled_tokens: int,
) -> None:
    """Copy the last sampled token and the draft tokens into the batch."""
    count = idx_mapping.shape[0]
    ends, beyond = query_start_loc[1 : count + 1], seq_lens[:count] - prefill_len[idx_mapping]
    last = last_sampled_tokens.view(-1)[idx_mapping]
    if logits_indices.shape[0] == count and num_new_sampled_tokens:  # no drafts
        logits_indices.copy_(ends - 1)
        scatter_where(input_ids, (logits_indices,), beyond > 0, last)
        return
    bounds = cu_num_logits[: count + 1]
    batch, offset, _ = segments(bounds, logits_indices.shape[0])
    rows, beyond = bounds.diff()[batch], beyond[batch]
    logits_indices.copy_(ends[batch] - rows + offset)
    draft = offset - num_new_sampled_tokens
    tokens = torch.where(draft < 0, last[batch], gather(draft_tokens, idx_mapping[batch], draft))
    scatter_where(input_ids, (logits_indices,), beyond >= torch.where(draft < 0, rows, 1), tokens)


@kernel_arguments(optional="is_single_token")
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    num_rejected: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    is_single_token: bool = False,
) -> None:
    """Count each request's sampled and rejected tokens. An unfinished prefill has none."""
    if is_single_token:  # num_sampled arrives uninitialised
        num_sampled.fill_(1)
    count = idx_mapping.shape[0]
    unfinished = seq_lens[:count] < prefill_len[idx_mapping]
    num_sampled.masked_fill_(unfinished, 0)
    num_rejected.copy_(torch.where(unfinished, 0, cu_num_logits[: count + 1].diff() - num_sampled))


@kernel_arguments(
    ignored="positions_stride prefill_positions_stride0 prefill_positions_stride1 block_size "
    "num_dims"
)
def prepare_rope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
) -> None:
    """Compute the positions along each axis of M-RoPE."""
    axes, count = positions.shape[0], input_positions.shape[0]
    starts = query_start_loc[: idx_mapping.shape[0] + 1]
    batch, _, real = segments(starts, count)
    prefilling = input_positions[starts[:-1].clamp(max=count - 1)] < prefill_lens[idx_mapping]
    request = idx_mapping[batch]
    rows = request * axes + torch.arange(axes, device=starts.device)[:, None]
    planned = gather(prefill_positions, rows, input_positions).long()
    found = torch.where(prefilling[batch], planned, input_positions + prefill_delta[request])
    assign_where(positions[:, :count], real, found)


def rope_positions_from_counts(
    self: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Replaces ``RopeState.prepare_positions`` of vLLM 0.34, which gets token counts."""
    batch, offset, _ = segments(query_start_loc[: len(idx_mapping) + 1], self.positions.shape[1])
    plain = (num_computed_tokens[idx_mapping][batch] + offset).long()
    tables = (self.positions, self.prefill_positions.gpu, self.prefill_delta.gpu)
    prepare_rope_positions(*tables, idx_mapping, query_start_loc, prefill_lens, plain)


def count_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    """Count the tokens of a step that samples none, as in pooling."""
    num_computed_tokens.index_add_(0, idx_mapping, query_start_loc[: len(idx_mapping) + 1].diff())


@kernel_arguments(
    ignored="output_bin_counts_stride sampled_tokens_stride all_token_ids_stride num_draft_tokens"
)
def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None,
    draft_tokens_out: Tensor | None,
) -> None:
    """Record a step's tokens in each request's state."""
    real, requests = idx_mapping >= 0, idx_mapping.clamp(min=0)
    if draft_tokens is not None and draft_tokens_out is not None:
        scatter_where(draft_tokens_out, (requests,), real[:, None], draft_tokens[: len(requests)])
    counts = num_sampled * real
    steps = torch.arange(sampled_tokens.shape[1], device=requests.device)
    sampled, places = steps < counts[:, None], total_len[requests][:, None] + steps
    tokens, rows = sampled_tokens * sampled, requests[:, None].expand_as(places)
    has_drafts = len(steps) > 1
    last = gather(tokens, row_numbers(tokens)[:, 0], counts - 1) if has_drafts else tokens[:, 0]
    fits = places < all_token_ids.shape[1]
    scatter_where(last_sampled_tokens.view(-1), (requests,), sampled[:, 0], last)
    scatter_where(all_token_ids, (rows, places * fits), sampled & fits, tokens)
    total_len.index_add_(0, requests, counts.to(total_len.dtype))
    if output_bin_counts is not None:
        add_at(output_bin_counts, rows, tokens, sampled)
    if query_start_loc is None:
        advance = -num_rejected
    else:
        advance = query_start_loc[: requests.shape[0] + 1].diff() - num_rejected
    num_computed_tokens.index_add_(0, requests, advance * real)
