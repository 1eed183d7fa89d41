"""Which twin stands for which kernel of the second model runner."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache

from vllm_fl._errors import SetupError
from vllm_fl.compat import release
from vllm_fl.triton_fallbacks import block_tables, forcing, gumbel, inputs, logits, logprobs
from vllm_fl.triton_fallbacks.launch import Twin

_PACKAGE = "vllm.v1.worker.gpu"

TWINS: dict[str, dict[str, Callable[..., None]]] = {
    "buffer_utils": {"_apply_write_kernel": block_tables.apply_write},
    "block_table": {
        "_gather_block_tables_kernel": block_tables.gather_block_tables,
        "_compute_slot_mappings_kernel": block_tables.compute_slot_mappings,
    },
    "input_batch": {
        "_prepare_prefill_inputs_kernel": inputs.prepare_prefill_inputs,
        "_prepare_pos_seq_lens_kernel": inputs.prepare_pos_seq_lens,
        "_combine_sampled_and_draft_tokens_kernel": inputs.combine_sampled_and_draft_tokens,
        "_get_num_sampled_and_rejected_kernel": inputs.get_num_sampled_and_rejected,
        "_post_update_kernel": inputs.post_update,
    },
    "metrics.logits": {"_num_nans_kernel": logprobs.count_nans},
    "sample.bad_words": {"_bad_words_kernel": logits.bad_words},
    "sample.gumbel": {
        "_temperature_kernel": logits.scale_by_temperature,
        "_gumbel_sample_kernel": gumbel.gumbel_sample,
        "_gumbel_combine_kernel": gumbel.gumbel_combine,
    },
    "sample.logit_bias": {"_bias_kernel": logits.bias_logits},
    "sample.logprob": {
        "_topk_log_softmax_kernel": logprobs.topk_log_softmax,
        "_ranks_kernel": logprobs.ranks,
        "_fill_logprob_token_ids_kernel": logprobs.fill_logprob_token_ids,
    },
    "sample.min_p": {"_min_p_kernel": logits.keep_min_p},
    "sample.penalties": {
        "_bincount_kernel": logits.bincount,
        "_penalties_kernel": logits.penalties,
    },
    "sample.prompt_logprob": {"_prompt_logprobs_token_ids_kernel": logprobs.next_prompt_tokens},
    "sample.thinking_budget": {
        "_update_committed_marker_cache_kernel": forcing.update_reasoning_markers,
        "_thinking_budget_kernel": forcing.end_reasoning,
    },
    "sample.trace_replay": {"_trace_replay_kernel": forcing.replay_trace},
    "structured_outputs": {"_apply_grammar_bitmask_kernel": logits.apply_grammar_bitmask},
}


def twins() -> dict[str, Twin]:
    """The twins of the kernels that this release has, by the kernel's full name."""
    found = {}
    for module_name, functions in TWINS.items():
        module = importlib.import_module(f"{_PACKAGE}.{module_name}")
        for name, function in functions.items():
            if hasattr(module, name):
                found[f"{module.__name__}.{name}"] = Twin(getattr(module, name), function)
    return found


@cache
def register() -> None:
    if release.has_first_runner():
        return
    from vllm.triton_utils.dispatcher import register_kernels

    found = twins()
    for name, twin in found.items():
        if twin.missing:
            raise SetupError(
                f"vLLM's kernel {name} no longer takes {', '.join(twin.missing)}; "
                f"vllm-fl supports vLLM {release.SUPPORTED}."
            )
    register_kernels(found)
