"""Fallbacks for the kernels that sample a token and report log probabilities."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from vllm_fl.triton_fallbacks.launch import kernel_arguments
from vllm_fl.triton_fallbacks.tensors import (
    assign_where,
    first,
    gather,
    highest,
    known_all_false,
    outside,
    require,
    segments,
    take,
)

_BELOW_ONE = 1 - 2**-24


@kernel_arguments(
    ignored="local_argmax_stride local_max_stride logits_cache logits_cache_stride_0 "
    "logits_cache_stride_1 logits_cache_col logits_cache_source "
    "logits_cache_source_stride logits_cache_row_mapping logits_stride bias bias_stride "
    "vocab_size per_token_col"
)
def gumbel_sample(
    local_argmax: Tensor,
    local_max: Tensor,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    seeds: Tensor,
    pos: Tensor,
    temp: Tensor,
    block_size: int,
    apply_temperature: bool,
    is_drafting: bool = False,
    use_fp64: bool = False,
    has_bias: bool = False,
) -> None:
    """Sample a candidate from each block of the vocabulary.

    A seed gives the same token as on a GPU.
    """
    require(not (is_drafting or has_bias), "drafts that are drawn at random")
    require(not use_fp64, "float64 Gumbel noise")
    rows, vocab_size = logits.shape
    requests = expanded_idx_mapping[:rows]
    temperature = torch.where(requests >= 0, temp[requests], 0)[:, None]
    random = temperature != 0
    scores = logits.float()
    if not known_all_false(random):
        scaled = scores / temperature if apply_temperature else scores
        noise = -exponential_noise(seeds[requests], pos[:rows], vocab_size).log()
        scores = torch.where(random, scaled + noise, scores)
    if padding := -vocab_size % block_size:
        scores = torch.nn.functional.pad(scores, (0, padding), value=-torch.inf)
    best, offset = highest(scores.unflatten(1, (-1, block_size)))
    local_max.copy_(best)
    local_argmax.copy_(offset + torch.arange(0, vocab_size, block_size, device=logits.device))


@kernel_arguments(ignored="local_argmax_stride local_max_stride num_blocks padded_num_blocks")
def gumbel_combine(local_argmax: Tensor, local_max: Tensor, sampled: Tensor) -> None:
    """Pick the best of the blocks' candidates."""
    sampled.copy_(local_argmax.gather(1, local_max.argmax(dim=1, keepdim=True))[:, 0])


def exponential_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Return vLLM's sampling noise: MurmurHash3 of seed, position and token, in wrapping int32."""
    state = torch.zeros_like(seeds, dtype=torch.int32)
    for word in (seeds, seeds >> 32, positions):
        state = _absorb(state, _scramble(word.to(torch.int32)))
    state = _absorb(state[:, None], _scrambled_tokens(vocab_size, seeds.device)) ^ 16
    state = (state ^ _shift_right(state, 16)) * _signed(0x85EBCA6B)
    state = (state ^ _shift_right(state, 13)) * _signed(0xC2B2AE35)
    state ^= _shift_right(state, 16)
    uniform = _shift_right(state, 16) * 2.0**-16 + ((state & 0xFFFF) + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp(max=_BELOW_ONE))


@cache
def _scrambled_tokens(vocab_size: int, device: torch.device) -> Tensor:
    return _scramble(torch.arange(vocab_size, dtype=torch.int32, device=device))


def _scramble(word: Tensor) -> Tensor:
    return _rotate_left(word * _signed(0xCC9E2D51), 15) * 0x1B873593


def _absorb(state: Tensor, scrambled: Tensor) -> Tensor:
    return _rotate_left(state ^ scrambled, 13) * 5 + _signed(0xE6546B64)


def _rotate_left(value: Tensor, bits: int) -> Tensor:
    return (value << bits) | _shift_right(value, 32 - bits)


def _shift_right(value: Tensor, bits: int) -> Tensor:
    return (value >> bits) & ((1 << (32 - bits)) - 1)


def _signed(constant: int) -> int:
    return constant - 2**32


@kernel_arguments(
    ignored="logits_stride topk_ids_stride topk vocab_size block_size topk_block_size"
)
def topk_log_softmax(output: Tensor, logits: Tensor, topk_ids: Tensor) -> None:
    """Compute the log probabilities of the given tokens."""
    output.copy_(compute_token_logprobs(logits, topk_ids))


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Replaces vLLM's ``compute_token_logprobs``, which Model Runner V1 also calls."""
    found = take(logits.log_softmax(dim=1, dtype=torch.float32), token_ids)
    return found.masked_fill_(outside(logits, token_ids), -torch.inf)


@kernel_arguments(ignored="logits_stride vocab_size block_size")
def ranks(output: Tensor, logits: Tensor, token_ids: Tensor) -> None:
    """Compute each given token's rank."""
    output.copy_((logits >= take(logits, token_ids.view(-1, 1))).sum(dim=1))


@kernel_arguments(ignored="logits_stride vocab_size block_size")
def count_nans(logits: Tensor, num_nans: Tensor) -> None:
    """Count the NaNs in each row of logits."""
    num_nans.copy_(logits.isnan().sum(dim=1))


@kernel_arguments(
    ignored="out_token_ids_stride out_valid_mask_stride topk_indices_stride "
    "per_req_token_ids_stride padded_cols"
)
def fill_logprob_token_ids(
    out_token_ids: Tensor,
    out_valid_mask: Tensor,
    sampled_token_ids: Tensor,
    topk_indices: Tensor,
    expanded_idx_mapping: Tensor,
    num_per_req_token_ids: Tensor,
    per_req_token_ids: Tensor,
    num_topk: int,
) -> None:
    """List the tokens to report: the sampled one, then ``logprob_token_ids`` or else the top k."""
    rows, width = out_token_ids.shape[0], out_token_ids.shape[1] - 1
    columns = torch.arange(width, device=out_token_ids.device)
    named = num_per_req_token_ids[expanded_idx_mapping]
    tokens = gather(per_req_token_ids, expanded_idx_mapping[:, None], columns)
    if num_topk:
        top = topk_indices[:rows, columns.clamp(max=num_topk - 1)]
        tokens = torch.where(named[:, None] > 0, tokens, top)
    valid = first(torch.where(named > 0, named, num_topk), width)
    out_token_ids[:, 0] = sampled_token_ids
    out_valid_mask[:, 0] = True
    assign_where(out_token_ids[:, 1:], valid, tokens)
    out_valid_mask[:, 1:] |= valid


@kernel_arguments(ignored="all_token_ids_stride block_size")
def next_prompt_tokens(
    prompt_logprobs_token_ids: Tensor,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> None:
    """Find the tokens that ``prompt_logprobs`` scores."""
    starts = query_start_loc[: idx_mapping.shape[0] + 1]
    batch, offset, real = segments(starts, prompt_logprobs_token_ids.shape[0])
    requests = idx_mapping[batch]
    tokens = gather(all_token_ids, requests, num_computed_tokens[requests] + 1 + offset)
    assign_where(prompt_logprobs_token_ids, real, tokens)
