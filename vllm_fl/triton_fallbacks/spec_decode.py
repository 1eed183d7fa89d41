"""Fallbacks for speculative decoding: draft rows, n-gram drafts, and a draft head's inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.support.unsupported import MOST_DRAFTS
from vllm_fl.triton_fallbacks.block_tables import PAD_SLOT, slots_of
from vllm_fl.triton_fallbacks.launch import TritonFallback, kernel_arguments
from vllm_fl.triton_fallbacks.tensors import assign_where, gather, known_max, row_numbers, segments


def draft_steps(local_pos: Tensor) -> Tensor:
    """Return 1, 2, ... up to the most draft tokens that any row of logits follows."""
    reach = known_max(local_pos, min(len(local_pos) - 1, MOST_DRAFTS))
    return torch.arange(1, reach + 1, device=local_pos.device)


def seen_tokens(
    places: Tensor,
    requests: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    local_pos: Tensor,
) -> Tensor:
    """Return each row's tokens at ``places``. Draft tokens follow the request's own."""
    beyond = places - total_len[requests][:, None]
    rows = row_numbers(places) - local_pos[:, None] + 1 + beyond
    drafts = input_ids[rows.clamp(0, len(input_ids) - 1)]
    return torch.where(beyond < 0, gather(all_token_ids, requests[:, None], places), drafts)


@kernel_arguments(ignored="block_size")
def expand_idx_mapping(
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    cu_num_logits: Tensor,
) -> None:
    """Give each row of logits its request. A request has one row, and one more for each draft."""
    batch, offset, _ = segments(cu_num_logits[: len(idx_mapping) + 1], len(expanded_idx_mapping))
    expanded_idx_mapping.copy_(idx_mapping[batch])
    expanded_local_pos.copy_(offset)


@kernel_arguments(ignored="num_logits block_size")
def gather_drafts(
    draft_sampled: Tensor,
    pos: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> None:
    """Collect the draft tokens that a step has scored."""
    pos.copy_(positions[logits_indices])
    in_prompt = pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    is_padding = in_prompt & (expanded_local_pos > 0)
    draft_sampled.copy_(input_ids[logits_indices].masked_fill(is_padding, -1))


@kernel_arguments(ignored="sampled_stride")
def flatten_sampled(
    flat_sampled: Tensor, sampled: Tensor, num_sampled: Tensor, cu_num_logits: Tensor
) -> None:
    """Line the accepted tokens up with their rows of logits."""
    batch, offset, _ = segments(cu_num_logits, len(flat_sampled))
    assign_where(flat_sampled, offset < num_sampled[batch], gather(sampled, batch, offset))


@kernel_arguments(ignored="token_ids_stride scratch_stride max_n_po2")
def ngram_scan(
    token_ids: Tensor,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    l: int,  # noqa: E741
    min_n: int,
    max_n: int,
    block_l: int,
) -> None:
    """Score each block of positions by its longest n-gram match. The latest wins a tie."""
    length = total_len[idx_mapping][:, None]
    width = min(l, known_max(length, l))
    tokens = token_ids[:, :width].index_select(0, idx_mapping)
    places = torch.arange(width, dtype=tokens.dtype, device=tokens.device)
    matches = (places < length) & (num_sampled[: len(tokens), None] > 0)
    best = torch.zeros_like(tokens)  # a 310P has no maximum of int64
    beyond = length < 0  # a column of False
    for n in range(1, max_n + 1):
        wanted = gather(token_ids, idx_mapping[:, None], length - n)
        matches = (tokens == wanted) & torch.cat([matches[:, 1:], beyond], dim=1)
        if n >= min_n:
            best = torch.where(matches, places + (n * (l + 1) + 1), best)
    blocks = F.pad(best, (0, -width % block_l)).unflatten(1, (-1, block_l)).amax(dim=2)
    scratch[: len(tokens)] = F.pad(blocks, (0, scratch.shape[1] - blocks.shape[1]))


@kernel_arguments(ignored="token_ids_stride scratch_stride n_blocks k k_po2 n_blocks_po2")
def ngram_finalize(
    token_ids: Tensor,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    drafts: Tensor,
    l: int,  # noqa: E741
) -> None:
    """Draft the tokens that followed the best n-gram match."""
    count, requests = len(idx_mapping), idx_mapping[:, None]
    score = scratch[:count].int().amax(dim=1, keepdim=True) - 1
    n = score // (l + 1)
    places = score - n * l + torch.arange(drafts.shape[1], device=drafts.device)
    found = (score >= 0) & (num_sampled[:count, None] > 0) & (places < total_len[requests])
    drafts[:count] = torch.where(found, gather(token_ids, requests, places), last_sampled[requests])


@kernel_arguments(ignored="max_num_reqs block_size")
def first_inputs(
    grid: tuple[int],
    last_token_indices: Tensor,
    draft_current_step: Tensor,
    draft_input_ids: Tensor,
    draft_positions: Tensor,
    draft_query_start_loc: Tensor,
    draft_seq_lens: Tensor,
    target_input_ids: Tensor,
    target_positions: Tensor,
    idx_mapping: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
) -> None:
    """Prepare a draft head's first pass: pair each accepted hidden state with the next token."""
    (count,), size = grid, len(target_input_ids)
    starts, requests = query_start_loc[: count + 1], idx_mapping[:count]
    last = starts[1:] - num_rejected[:count] - 1
    following = torch.where(
        num_sampled[:count] > 0,
        last_sampled.view(-1)[requests].int(),
        next_prefill_tokens.view(-1)[requests],
    )
    batch, _, real = segments(starts, size)
    ahead = last[batch] - torch.arange(size, dtype=last.dtype, device=last.device)
    shifted = torch.cat([target_input_ids[1:], target_input_ids[:1]])
    kept = real & (ahead >= 0)
    assign_where(draft_input_ids[:size], kept, torch.where(ahead == 0, following[batch], shifted))
    assign_where(draft_positions[:size], kept, target_positions[:size])
    _fill(last_token_indices, last)
    _fill(draft_seq_lens, seq_lens[:count])
    draft_query_start_loc[:count] = starts[:-1]
    draft_query_start_loc[count:] = starts[-1]
    draft_current_step.zero_()


@kernel_arguments(ignored="draft_tokens_stride max_num_reqs block_size")
def second_inputs(
    draft_tokens: Tensor,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    advance_draft_positions: bool,
) -> None:
    """Prepare a draft head's second pass, from its first draft token."""
    count = len(draft_tokens)
    input_ids[:count] = draft_tokens
    sample_src_positions[:count] += 1
    lengths = target_seq_lens[:count] - num_rejected[:count]
    if advance_draft_positions:
        positions[:count] = (positions[:count] + 1).clamp(max=max_model_len - 1)
        lengths = (lengths + 1).clamp(max=max_model_len)
    _fill(seq_lens, lengths)
    query_start_loc.copy_(
        torch.arange(len(query_start_loc), device=lengths.device).clamp(max=count)
    )


@kernel_arguments(
    ignored="output_draft_tokens_stride next_input_hidden_states_stride hidden_states_stride "
    "hidden_size block_size"
)
def next_inputs(
    grid: tuple[int],
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    seq_lens: Tensor,
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool,
) -> None:
    """Record a later draft token, and prepare the head's next pass."""
    ours, step = slice(grid[0]), current_draft_step.view(1)
    steps = torch.arange(output_draft_tokens.shape[1], device=step.device)
    assign_where(output_draft_tokens[ours], steps == step, draft_tokens[ours, None])
    goes_on = step < num_speculative_steps - 1
    sample_src_positions[ours] += goes_on.long()
    assign_where(input_ids[ours], goes_on, draft_tokens[ours].int())
    assign_where(next_input_hidden_states[ours], goes_on, hidden_states[ours])
    if advance_draft_positions:
        for counts, limit in (
            (positions[ours], max_model_len.long() - 1),
            (seq_lens[ours], max_model_len),
        ):
            assign_where(counts, goes_on, torch.minimum(counts + 1, limit))


def _fill(buffer: Tensor, values: Tensor) -> None:
    buffer[: len(values)] = values
    buffer[len(values) :] = 0


@kernel_arguments(ignored="num_sampled_tokens_per_req stride_sampled_token_ids block_size_tokens")
def next_tokens(
    sampled_token_ids: Tensor,
    discard_request_mask: Tensor,
    backup_next_token_ids: Tensor,
    next_token_ids: Tensor,
    valid_sampled_tokens_count: Tensor,
    vocab_size: int,
    num_reqs: int,
) -> None:
    """Model Runner V1: find the token from which each request's drafts continue."""
    sampled = sampled_token_ids[:num_reqs]
    valid = (sampled != -1) & (sampled < vocab_size) & ~discard_request_mask[:num_reqs, None]
    columns = torch.arange(sampled.shape[1], device=sampled.device)
    last = torch.where(valid, columns, 0).int().amax(dim=1, keepdim=True).long()
    counts = valid.sum(dim=1)
    found = sampled.gather(1, last)[:, 0]
    next_token_ids[:num_reqs] = torch.where(counts > 0, found, backup_next_token_ids[:num_reqs])
    valid_sampled_tokens_count[:num_reqs] = counts


def last_kept(
    cu_num_draft_tokens: Tensor,
    valid_sampled_tokens_count: Tensor,
    query_start_loc_gpu: Tensor,
    token_indices_to_sample: Tensor,
    num_reqs: int,
) -> None:
    """Model Runner V1: find each request's last accepted token."""
    rejected = _rejected(cu_num_draft_tokens[:num_reqs], valid_sampled_tokens_count[:num_reqs])
    token_indices_to_sample[:num_reqs] = query_start_loc_gpu[1 : num_reqs + 1] - 1 - rejected


def last_kept_and_rejected(
    cu_num_draft_tokens: Tensor,
    valid_sampled_tokens_count: Tensor,
    query_start_loc_gpu: Tensor,
    token_indices_to_sample: Tensor,
    num_rejected_tokens_gpu: Tensor,
    num_reqs: int,
) -> None:
    """The same, and count the rejected draft tokens."""
    counts = (cu_num_draft_tokens[:num_reqs], valid_sampled_tokens_count[:num_reqs])
    last_kept(*counts, query_start_loc_gpu, token_indices_to_sample, num_reqs)
    num_rejected_tokens_gpu[:num_reqs] = _rejected(*counts)


def _rejected(cu_num_draft_tokens: Tensor, sampled: Tensor) -> Tensor:
    drafts = F.pad(cu_num_draft_tokens, (1, 0)).diff()
    return torch.where(drafts > 0, drafts + 1 - sampled, 0)


def _dispatched(function: Callable[..., None]) -> Callable[..., None]:
    """Adapt a fallback to vLLM 0.30 and later, where a dispatcher object launches the kernel."""

    def launch(dispatcher: Any, *args: Any, **kwargs: Any) -> None:
        TritonFallback(dispatcher.kernel, function)[None](*args, **kwargs)

    return launch


launch_next_tokens = _dispatched(next_tokens)
launch_last_kept = _dispatched(last_kept_and_rejected)


def advance(
    positions_1d: Tensor,
    block_table_tensor: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_model_len: int,
    out_clamped_positions: Tensor,
    out_slot_mapping: Tensor,
    input_batch_size: int | None = None,
) -> None:
    """Move a draft head on by one position. Past the context, a request writes to no slot."""
    count = len(positions_1d)
    beyond = positions_1d + 1 >= max_model_len
    positions = (positions_1d + 1).masked_fill(beyond, 0)
    requests = torch.arange(count, device=positions.device)
    slots = slots_of(block_table_tensor, requests, positions, block_size)
    out_clamped_positions[:count] = positions
    out_slot_mapping[:count] = slots.masked_fill(beyond, PAD_SLOT)
    out_slot_mapping[count : input_batch_size or count] = PAD_SLOT
    seq_lens[:count] = (seq_lens[:count] + 1).masked_fill(beyond, 1).clamp(max=max_model_len)
