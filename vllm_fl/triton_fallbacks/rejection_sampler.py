"""Rejection sampling for speculative decoding.

A token is sampled from each row as if nothing had been drafted, and a draft is accepted while it is
that token. For greedy drafts this equals vLLM's rejection sampling: a draft passes with its own
probability, and else another token comes in proportion to its own. So it needs only the device's
ordinary sampler.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.triton_fallbacks.tensors import require, segments

if TYPE_CHECKING:
    from vllm.v1.sample.metadata import SamplingMetadata


def verify(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    *refused: Any,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Model Runner V2's ``rejection_sample``. A seed gives the same tokens as without drafts."""
    from vllm.v1.worker.gpu.sample import sampler

    require(draft_logits_cache is None, "drafts that are drawn at random")
    arguments = (target_logits, expanded_idx_mapping, temperature, seed, pos, False, False)
    drawn = sampler.gumbel_sample(*arguments)
    steps = torch.arange(num_speculative_steps + 1, device=drawn.device)
    rows, last = cu_num_logits[:-1, None] + steps, cu_num_logits[1:, None].long() - 1
    sampled = drawn[torch.minimum(rows, last)]
    agrees = (rows < last) & (sampled == draft_sampled[torch.minimum(rows + 1, last)].long())
    return sampled, _leading(agrees) + 1


def verify_logits(
    draft_token_ids: Tensor,
    num_draft_tokens: list[int],
    max_spec_len: int,
    cu_num_draft_tokens: Tensor,
    draft_probs: Tensor | None,
    target_logits: Tensor,
    bonus_token_ids: Tensor,
    sampling_metadata: SamplingMetadata,
    *refused: Any,
    **options: Any,
) -> Tensor:
    """Model Runner V1's ``rejection_sample``. The runner has already sampled the bonus token."""
    require(draft_probs is None, "drafts that are drawn at random")
    if not max_spec_len:  # every draft was withdrawn, as at the end of the context
        return bonus_token_ids.view(-1, 1).int()
    starts = F.pad(cu_num_draft_tokens, (1, 0))
    drawn = _draw(target_logits, starts, num_draft_tokens, sampling_metadata)
    steps = torch.arange(max_spec_len + 1, device=drawn.device)
    rows = starts[:-1, None] + steps
    is_draft, rows = rows < starts[1:, None], rows.clamp(max=len(drawn) - 1)
    sampled = torch.where(is_draft, drawn[rows].int(), bonus_token_ids.view(-1, 1).int())
    kept = _leading(is_draft & (sampled == draft_token_ids[rows]))
    return sampled.masked_fill_(steps > kept[:, None], -1)


def verify_probabilities(
    draft_token_ids: Tensor,
    num_draft_tokens: list[int],
    max_spec_len: int,
    cu_num_draft_tokens: Tensor,
    draft_probs: Tensor | None,
    target_probs: Tensor,
    bonus_token_ids: Tensor,
    sampling_metadata: SamplingMetadata,
) -> Tensor:
    """The same before vLLM 0.16, which passes probabilities."""
    drafts = (draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs)
    return verify_logits(*drafts, target_probs.log(), bonus_token_ids, sampling_metadata)


def _draw(logits: Tensor, starts: Tensor, counts: list[int], sampling: SamplingMetadata) -> Tensor:
    from vllm.v1.sample.ops import topk_topp_sampler

    if sampling.all_greedy:
        return logits.argmax(dim=1)
    owners = [request for request, count in enumerate(counts) for _ in range(count)]
    seeded = sampling.generators
    generators = {row: seeded[request] for row, request in enumerate(owners) if request in seeded}
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    drawn: Tensor = topk_topp_sampler.random_sample(probabilities, generators)
    if sampling.all_random:
        return drawn
    greedy = (sampling.temperature == 0)[segments(starts, len(logits))[0]]
    return torch.where(greedy, logits.argmax(dim=1), drawn)


def _leading(agrees: Tensor) -> Tensor:
    """Count each row's leading true entries."""
    return ((~agrees).float().cumsum(dim=1) == 0).float().sum(dim=1).int()


def expand_batch_to_tokens(
    x: Tensor, cu_num_tokens: Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat each request's value for each of its draft tokens."""
    requests, _, _ = segments(F.pad(cu_num_tokens, (1, 0)), num_tokens)
    return x.masked_fill(x == replace_from, replace_to)[requests]


def ban_for_every_request(
    original: Callable[..., None],
    logits: Tensor,
    bad_words_token_ids: dict[int, list[list[int]]],
    past_tokens_ids: list[list[int]],
    num_draft_tokens: list[int],
) -> None:
    """Hook for ``apply_bad_words_with_drafts``: gives every request a list of bad words.

    vLLM 0.13 miscounts the rows after a request that has none.
    """
    words = {i: bad_words_token_ids.get(i, []) for i in range(len(num_draft_tokens))}
    original(logits, words, past_tokens_ids, num_draft_tokens)
