"""The Triton fallbacks that patches install. Their declarations name the kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from patchkit import Ref, Replace
from vllm_fl import _patching
from vllm_fl.triton_fallbacks import block_tables, inputs, logits, sampler, spec_decode
from vllm_fl.triton_fallbacks.launch import TritonFallback


class LazyFallback:
    """A descriptor that builds a ``TritonFallback`` for the kernel which its patch is to replace.

    The engine reads it as the patch applies, so a function that does not fit fails that patch
    alone.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> TritonFallback:
        return TritonFallback(in_place_of_kernel(self._name), self._function)


def in_place_of_kernel(name: str) -> Any:
    """Return what is now at the target of the patch that installs ``Fallbacks.<name>``."""
    change = Replace(Ref(f"{__name__}:Fallbacks.{name}"))
    (patch,) = (p for p in _patching.engine().patch_set if p.change == change)
    places = (getattr(sys.modules.get(t.module), t.qualname, None) for t in patch.targets)
    return next(found for found in places if found is not None)


class Fallbacks:
    """Every fallback, under the name that its patch refers to."""

    apply_write = LazyFallback(block_tables.apply_write)
    gather_block_tables = LazyFallback(block_tables.gather_block_tables)
    slot_mappings = LazyFallback(block_tables.compute_slot_mappings)
    prefill_inputs = LazyFallback(inputs.prepare_prefill_inputs)
    positions = LazyFallback(inputs.prepare_pos_seq_lens)
    decode_inputs = LazyFallback(inputs.combine_sampled_and_draft_tokens)
    num_sampled = LazyFallback(inputs.get_num_sampled_and_rejected)
    post_update = LazyFallback(inputs.post_update)
    computed_tokens = LazyFallback(inputs.count_computed_tokens)
    rope_positions = LazyFallback(inputs.prepare_rope_positions)
    temperature = LazyFallback(logits.scale_by_temperature)
    gumbel_sample = LazyFallback(sampler.gumbel_sample)
    gumbel_combine = LazyFallback(sampler.gumbel_combine)
    num_nans = LazyFallback(sampler.count_nans)
    trace_replay = LazyFallback(logits.replay_trace)
    min_p = LazyFallback(logits.keep_min_p)
    token_counts = LazyFallback(logits.bincount)
    penalties = LazyFallback(logits.penalties)
    logit_bias = LazyFallback(logits.bias_logits)
    bad_words = LazyFallback(logits.bad_words)
    grammar_bitmask = LazyFallback(logits.apply_grammar_bitmask)
    reasoning_markers = LazyFallback(logits.update_reasoning_markers)
    thinking_budget = LazyFallback(logits.end_reasoning)
    ranks = LazyFallback(sampler.ranks)
    named_logprobs = LazyFallback(sampler.fill_logprob_token_ids)
    prompt_logprobs = LazyFallback(sampler.next_prompt_tokens)
    log_softmax = LazyFallback(sampler.topk_log_softmax)
    draft_rows = LazyFallback(spec_decode.expand_idx_mapping)
    gather_drafts = LazyFallback(spec_decode.gather_drafts)
    flatten_sampled = LazyFallback(spec_decode.flatten_sampled)
    ngram_scan = LazyFallback(spec_decode.ngram_scan)
    ngram_drafts = LazyFallback(spec_decode.ngram_finalize)
    head_first_inputs = LazyFallback(spec_decode.first_inputs)
    head_second_inputs = LazyFallback(spec_decode.second_inputs)
    head_next_inputs = LazyFallback(spec_decode.next_inputs)
    next_tokens = LazyFallback(spec_decode.next_tokens)
    last_kept = LazyFallback(spec_decode.last_kept)
    last_kept_and_rejected = LazyFallback(spec_decode.last_kept_and_rejected)
