"""Fallbacks for the kernels that change the logits before sampling."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_fl.ops.tensors import upload
from vllm_fl.triton_fallbacks.launch import kernel_arguments
from vllm_fl.triton_fallbacks.spec_decode import draft_steps, seen_tokens
from vllm_fl.triton_fallbacks.tensors import (
    add_at,
    assign_where,
    bit_values,
    first,
    gather,
    known_all_false,
    membership,
    passed,
    row_numbers,
    unpack_bits,
)

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


@kernel_arguments(ignored="logits_stride vocab_size block_size")
def scale_by_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """Divide the logits by the temperature."""
    divisor = temperature[expanded_idx_mapping][:, None]
    logits.div_(torch.where(divisor == 0, 1, divisor))


@kernel_arguments(ignored="logits_stride vocab_size block_size")
def keep_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    """Apply ``min_p``."""
    floor = logits.amax(dim=1).float() + min_p[expanded_idx_mapping].log()
    logits.masked_fill_(logits < floor[:, None], -torch.inf)


@kernel_arguments(ignored="all_token_ids_stride prompt_bin_mask_stride output_bin_counts_stride")
def bincount(
    grid: tuple[int, int],
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    block_size: int,
) -> None:
    """Count each request's prompt and output tokens, for the penalties."""
    requests = expanded_idx_mapping
    tokens = all_token_ids[:, : grid[1] * block_size][requests]
    in_prompt = first(prompt_len[requests], tokens.shape[1])
    in_output = first(prefill_len[requests], tokens.shape[1]) & ~in_prompt

    seen = membership(tokens, in_prompt, 32 * prompt_bin_mask.shape[1]).unflatten(1, (-1, 32))
    prompt_bin_mask[requests] |= (seen * bit_values(seen.device)).sum(dim=-1).int()
    add_at(output_bin_counts, requests[:, None], tokens, in_output)


@kernel_arguments(
    ignored="logits_stride prompt_bin_mask_stride output_bin_counts_stride vocab_size block_size"
)
def penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    """Apply the repetition, frequency and presence penalties."""
    requests, vocab_size = expanded_idx_mapping, logits.shape[1]
    counts = output_bin_counts.index_select(0, requests)[:, :vocab_size]
    rows, steps = row_numbers(logits), draft_steps(expanded_local_pos)
    drafts = token_ids[(rows + 1 - steps).clamp(min=0)]
    add_at(counts, rows, drafts, steps <= expanded_local_pos[:, None])
    generated = counts > 0
    repeated = generated | unpack_bits(prompt_bin_mask[requests], vocab_size)
    factor = torch.where(repeated, repetition_penalty[requests][:, None], 1.0)
    logits *= torch.where(logits > 0, factor.reciprocal(), factor)
    logits -= frequency_penalty[requests][:, None] * counts
    logits -= presence_penalty[requests][:, None] * generated


@kernel_arguments(
    ignored="logits_stride vocab_size allowed_token_ids_stride bias_token_ids_stride bias_stride "
    "stop_token_ids_stride block_size logits_block_size"
)
def bias_logits(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    bias_token_ids: Tensor,
    bias: Tensor,
    pos: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
    restore_when_all_masked: Any = None,
) -> None:
    """Apply ``allowed_token_ids``, ``logit_bias`` and ``min_tokens``."""
    requests, vocab_size = expanded_idx_mapping, logits.shape[1]

    def listed(ids: Tensor, counts: Tensor) -> Tensor:
        return membership(ids[requests], first(counts[requests], ids.shape[1]), vocab_size)

    restricted = num_allowed_token_ids[requests][:, None] > 0
    if not known_all_false(restricted):
        allowed = listed(allowed_token_ids, num_allowed_token_ids)
        logits.masked_fill_(restricted & ~allowed, -torch.inf)

    biased = first(num_logit_bias[requests], bias.shape[1])
    biases = torch.where(biased, bias[requests], 0)
    add_at(logits, row_numbers(logits), bias_token_ids[requests], biases)

    too_early = (pos + 1 < min_lens[requests])[:, None]
    if known_all_false(too_early):
        return
    stops = too_early & listed(stop_token_ids, num_stop_token_ids)
    if check_all_masked_rows:
        # A grammar that allows nothing but stopping outranks min_tokens.
        stuck = logits.masked_fill(stops, -torch.inf).amax(dim=1) == -torch.inf
        restore = stuck & (restore_when_all_masked[requests] != 0)
        stops &= ~(restore[:, None] & logits.isfinite())
    logits.masked_fill_(stops, -torch.inf)


@kernel_arguments(
    ignored="logits_stride bad_word_token_ids_stride bad_word_offsets_stride all_token_ids_stride"
)
def bad_words(
    grid: tuple[int, int],
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
) -> None:
    """Ban a word's last token where the output ends with the rest of the word."""
    requests, words = expanded_idx_mapping, grid[1]
    tokens = bad_word_token_ids[requests]
    exists = first(num_bad_words[requests], words)
    offsets = bad_word_offsets[requests][:, : words + 1].long()
    starts, ends = (
        torch.where(exists, x, tokens.shape[1]) for x in (offsets[:, :-1], offsets[:, 1:])
    )

    # Compare every stored token with the output token that it would have to be.
    places = torch.arange(tokens.shape[1], device=tokens.device)
    word = passed(ends, tokens.shape[1]).long()
    back = ends.gather(1, word.clamp(max=words - 1)) - 1 - places
    end = (total_len[requests] + expanded_local_pos)[:, None]
    history = (requests, all_token_ids, total_len, input_ids, expanded_local_pos)
    differs = (back > 0) & (tokens != seen_tokens(end - back, *history))
    mismatches = torch.zeros(tokens.shape[0], words + 1, dtype=torch.int32, device=tokens.device)
    mismatches.scatter_add_(1, word, differs.int())

    long_enough = ends - starts - 1 <= end - prompt_len[requests][:, None]
    banned = exists & long_enough & (mismatches[:, :words] == 0)
    last_tokens = tokens.gather(1, ends - 1)
    logits.masked_fill_(membership(last_tokens, banned, logits.shape[1]), -torch.inf)


@kernel_arguments(ignored="logits_stride bitmask_stride vocab_size block_size")
def apply_grammar_bitmask(
    logits: Tensor, logits_indices: Tensor, cu_num_logits: Tensor, bitmask: Tensor, mask_stride: int
) -> None:
    """Mask the tokens that a grammar forbids. Each request has ``mask_stride`` masks.

    A mask without a row of logits repeats the request's first.
    """
    requests = logits_indices // mask_stride
    starts, offsets = cu_num_logits[requests], logits_indices - requests * mask_stride
    spare = torch.where(starts + offsets < cu_num_logits[requests + 1], 0, offsets)
    masks = bitmask.index_select(0, row_numbers(bitmask)[:, 0] - spare)
    _mask_rows(logits, starts + offsets - spare, masks)


def _mask_rows(logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
    allowed = unpack_bits(bitmask, logits.shape[1])
    masked = torch.where(allowed, logits.index_select(0, rows), -torch.inf)
    logits.index_copy_(0, rows.long(), masked)


def mask_by_grammar(
    scheduler_output: SchedulerOutput,
    grammar_output: GrammarOutput,
    input_batch: Any,
    logits: Tensor,
) -> None:
    """Replaces Model Runner V1's ``apply_grammar_bitmask`` with plain torch.

    vLLM's needs pinned memory or a kernel of xgrammar's.
    """
    drafts = scheduler_output.scheduled_spec_decode_tokens
    counts = {request: 1 + len(drafts.get(request, ())) for request in input_batch.req_ids}
    starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    requests, bitmask = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
    # The masks are packed, or from vLLM 0.33 at a fixed stride. Where both fit, they agree.
    is_packed = len(bitmask) == sum(counts[request] for request in requests)
    rows: list[int] = []
    masks: list[int] = []
    for number, request in enumerate(requests):
        at = len(masks) if is_packed else number * len(bitmask) // len(requests)
        rows += range(starts[request], starts[request] + counts[request])
        masks += range(at, at + counts[request])
    given = (torch.tensor(rows), torch.tensor(bitmask[masks]))
    _mask_rows(logits, *(upload(tensor, logits.device) for tensor in given))


_CERTAIN = 1e9


@kernel_arguments(ignored="all_token_ids_stride start_len natural_end_len block")
def update_reasoning_markers(
    req_ids: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    max_len: int,
) -> None:
    """Find where reasoning last began and ended.

    The kernel scans new tokens; this scans them all.
    """
    tokens, length = all_token_ids[req_ids], total_len[req_ids]
    budgeted = thinking_token_budget[req_ids] >= 0
    for cached, found in (
        (cached_last_start, _last_match(tokens, length, reasoning_start_token_ids)),
        (cached_last_end, _last_match(tokens, length, natural_reasoning_end_token_ids)),
        (cached_scan_pos, (length - max_len + 1).clamp(min=0)),
    ):
        cached[req_ids] = torch.where(budgeted, found, cached[req_ids]).to(cached.dtype)


@kernel_arguments(ignored="logits_stride all_token_ids_stride natural_end_len end_len")
def end_reasoning(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
    start_len: int,
) -> None:
    """Force the end-of-reasoning tokens once ``thinking_token_budget`` is spent."""
    requests, marker = expanded_idx_mapping, reasoning_end_token_ids
    budget, length = thinking_token_budget[requests], total_len[requests] + expanded_local_pos
    history = (requests, all_token_ids, total_len, input_ids, expanded_local_pos)

    def end_with(ends: Tensor, tokens: Tensor) -> Tensor:
        places = ends[:, :, None] + torch.arange(-len(tokens), 0, device=ends.device)
        seen = seen_tokens(places.flatten(1), *history).view(places.shape)
        return (seen == tokens).all(dim=2) & (ends >= len(tokens))

    def latest(cached: Tensor, tokens: Tensor) -> Tensor:
        """Return a marker's last position, also among the draft tokens, which the cache omits."""
        ends = total_len[requests][:, None] + draft_steps(expanded_local_pos)
        found = torch.where(end_with(ends, tokens) & (ends <= length[:, None]), ends, 0)
        return torch.cat([cached[requests][:, None], found.int() - len(tokens)], dim=1).amax(dim=1)

    began = latest(cached_last_start, reasoning_start_token_ids)
    reasoning = (began >= 0) & (began > latest(cached_last_end, natural_reasoning_end_token_ids))
    over = (budget >= 0) & reasoning & (length - began - start_len >= budget)
    if known_all_false(over):
        return

    written = torch.zeros_like(length)
    for count in range(1, marker.shape[0]):
        written = torch.where(end_with(length[:, None], marker[:count])[:, 0], count, written)
    tokens = torch.arange(logits.shape[1], dtype=marker.dtype, device=logits.device)
    logits.masked_fill_(over[:, None] & (tokens == marker[written][:, None]), _CERTAIN)


@kernel_arguments(ignored="trace_token_ids_stride")
def replay_trace(
    sampled: Tensor,
    idx_mapping: Tensor,
    trace_token_ids: Tensor,
    trace_len: Tensor,
    total_len: Tensor,
    prompt_len: Tensor,
) -> None:
    """Force the tokens of a trace, for ``--enable-trace-replay``."""
    step = total_len[idx_mapping] - prompt_len[idx_mapping]
    replaying = (idx_mapping >= 0) & (step >= 0) & (step < trace_len[idx_mapping])
    assign_where(sampled, replaying, gather(trace_token_ids, idx_mapping, step))


def _last_match(tokens: Tensor, length: Tensor, marker: Tensor) -> Tensor:
    windows = tokens.unfold(1, marker.shape[0], 1)
    places = torch.arange(windows.shape[1], device=tokens.device)
    matches = (windows == marker).all(dim=2) & (places + marker.shape[0] <= length[:, None])
    return torch.where(matches, places, -1).amax(dim=1)
