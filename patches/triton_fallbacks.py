"""Torch fallbacks in place of the Triton kernels of Model Runner V2.

A fallback goes by the shapes of its tensors, so ``uses`` lists the functions that launch its
kernel, as well as the ``@triton.jit`` helpers whose work it repeats. Helpers that only refused
features reach (sampled drafts, float64 noise) are left out.

vLLM's ``register_kernels`` would make the same assignments, but they could be neither reported nor
reverted. Where a fallback is not in effect, the patches ``interpreter.*`` let vLLM's own kernel
run.
"""

from dataclasses import replace

from patchkit import Add, Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda, off_cuda_with_triton

_RUNNER = "vllm.v1.worker.gpu"
_V2_RUNNER = ">=0.34"
_INTERPRETER = "vllm_fl.triton_fallbacks.interpreter"
_TORCH_PATH = "vLLM's runner has a path without Triton that a platform can choose."
_NOISE = (
    "gumbel_block_argmax",
    "gumbel_noised_argmax",
    "_log1p_neg_stable",
    "murmur3_uniform32",
    "murmur3_hash32",
    "_murmur3_mix",
    "_murmur3_rotl32",
    "_murmur3_fmix32",
)


def _fallback(name: str, features: str, kernel: str, job: str, *uses: str) -> Patch:
    """Declare a fallback for a kernel.

    ``features`` are those that launch the kernel, and ``uses`` are names in its module.
    """
    module, attribute = f"{_RUNNER}.{kernel.partition(':')[0]}", name.replace("-", "_")
    return Patch(
        id=f"runner.twin-{name}",
        target=f"{_RUNNER}.{kernel}",
        change=Replace(Ref(f"vllm_fl.triton_fallbacks.registry:Fallbacks.{attribute}")),
        versions=_V2_RUNNER,
        phase="worker",
        guard=off_cuda,
        uses=[f"{module}:{symbol}" for symbol in uses],
        aliases=False,  # no release imports a kernel by name, and the search visits every module
        needed_for=[f"{feature} without Triton" for feature in features.split(", ")],
        probe=Ref(f"vllm_fl.probes.runner:fallbacks.{attribute}"),
        why=f"{job}, in torch instead of Triton.",
        remove_when=_TORCH_PATH,
    )


def _of_tables(name: str, kernel: str, job: str, *uses: str) -> Patch:
    """Declare a fallback for a kernel that takes a pointer table, and so cannot be interpreted."""
    return replace(_fallback(name, "serving", kernel, job, *uses), needed_for="serving")


def _decorator(name: str) -> Patch:
    return Patch(
        id=f"interpreter.{name}",
        target=f"vllm.triton_utils:triton.{name}",
        change=Wrap(Ref(f"{_INTERPRETER}:decorate")),
        versions=">=0.13",
        guard=off_cuda,
        needed_for="Triton's interpreter",
        aliases=False,
        why="Lets a runner's kernel that has no fallback run under Triton's interpreter.",
        remove_when=_TORCH_PATH,
    )


def _in_library(name: str, method: str, change: Add | Wrap, why: str) -> Patch:
    return Patch(
        id=f"interpreter.{name}",
        # Through the interpreter's module, so that only a process which interprets is patched.
        target=f"triton.runtime.interpreter:triton.runtime.jit.JITFunction.{method}",
        change=change,
        versions=">=0.13",
        phase="worker",
        guard=off_cuda_with_triton,
        needed_for="Triton's interpreter",
        why=why,
        remove_when="Triton can interpret one launch without TRITON_INTERPRET.",
    )


PATCHES = [
    _of_tables(
        "apply-write",
        "buffer_utils:_apply_write_kernel",
        "Writes staged rows into the runner's tables",
        "StagedWriteTensor.apply_write",
        "FusedStagedWriter.apply",
        "_load_ptr",
    ),
    _of_tables(
        "gather-block-tables",
        "block_table:_gather_block_tables_kernel",
        "Collects the batch's block tables",
        "BlockTables.gather_block_tables",
        "_load_ptr",
    ),
    _of_tables(
        "slot-mappings",
        "block_table:_compute_slot_mappings_kernel",
        "Maps tokens to cache slots",
        "BlockTables.compute_slot_mappings",
        "_load_ptr",
    ),
    _fallback(
        "prefill-inputs",
        "serving",
        "input_batch:_prepare_prefill_inputs_kernel",
        "Copies prompt tokens into the batch",
        "prepare_prefill_inputs",
    ),
    _fallback(
        "positions",
        "serving",
        "input_batch:_prepare_pos_seq_lens_kernel",
        "Works out positions and sequence lengths",
        "prepare_pos_seq_lens",
    ),
    _fallback(
        "decode-inputs",
        "serving",
        "input_batch:_combine_sampled_and_draft_tokens_kernel",
        "Copies the last drawn tokens into the batch",
        "combine_sampled_and_draft_tokens",
    ),
    _fallback(
        "num-sampled",
        "sampling",
        "input_batch:_get_num_sampled_and_rejected_kernel",
        "Counts the tokens that each request has drawn",
        "get_num_sampled_and_rejected",
    ),
    _fallback(
        "post-update",
        "sampling",
        "input_batch:_post_update_kernel",
        "Records a step's tokens in each request's state",
        "post_update",
    ),
    _fallback(
        "temperature",
        "sampling",
        "sample.gumbel:_temperature_kernel",
        "Divides the logits by the temperature",
        "apply_temperature",
    ),
    _fallback(
        "gumbel-sample",
        "sampling",
        "sample.gumbel:_gumbel_sample_kernel",
        "Draws a candidate from each block of the vocabulary",
        "gumbel_sample",
        *_NOISE,
    ),
    _fallback(
        "gumbel-combine",
        "sampling",
        "sample.gumbel:_gumbel_combine_kernel",
        "Picks the best of the blocks' candidates",
        "gumbel_sample",
    ),
    _fallback(
        "computed-tokens",
        "pooling, pipeline parallelism",
        "input_batch:_post_update_num_computed_tokens_kernel",
        "Counts the tokens of a step that samples none, as in pooling",
        "post_update_num_computed_tokens",
    ),
    replace(
        _fallback(
            "rope-positions",
            "multimodal RoPE",
            "mm.rope:_prepare_rope_positions_kernel",
            "Works out positions along each axis of multimodal RoPE",
            "RopeState.prepare_positions",
        ),
        versions=">=0.35",
    ),
    Patch(
        id="runner.rope-positions",
        target=f"{_RUNNER}.mm.rope:RopeState.prepare_positions",
        change=Replace(Ref("vllm_fl.triton_fallbacks.inputs:rope_positions_from_counts")),
        versions=">=0.34,<0.35",
        phase="worker",
        guard=off_cuda,
        uses=[f"{_RUNNER}.mm.rope:_prepare_rope_positions_kernel"],
        needed_for="multimodal RoPE without Triton",
        probe=Ref("vllm_fl.probes.runner:rope_positions_from_counts"),
        why="The same for the release whose kernel gets counts of tokens, and not their positions.",
        remove_when="vLLM 0.34 is no longer supported.",
    ),
    _fallback(
        "num-nans",
        "counting NaNs",
        "metrics.logits:_num_nans_kernel",
        "Counts NaNs for VLLM_COMPUTE_NANS_IN_LOGITS",
        "get_num_nans",
    ),
    _fallback(
        "trace-replay",
        "trace replay",
        "sample.trace_replay:_trace_replay_kernel",
        "Forces a trace's tokens for --enable-trace-replay",
        "apply_trace_tokens",
    ),
    _fallback("min-p", "sampling", "sample.min_p:_min_p_kernel", "Applies min_p", "apply_min_p"),
    _fallback(
        "token-counts",
        "sampling",
        "sample.penalties:_bincount_kernel",
        "Counts a request's tokens for its penalties",
        "bincount",
    ),
    _fallback(
        "penalties",
        "sampling",
        "sample.penalties:_penalties_kernel",
        "Applies the repetition, frequency and presence penalties",
        "apply_penalties",
    ),
    _fallback(
        "logit-bias",
        "sampling",
        "sample.logit_bias:_bias_kernel",
        "Applies logit_bias, allowed_token_ids and min_tokens",
        "apply_logit_bias",
    ),
    _fallback(
        "bad-words",
        "sampling",
        "sample.bad_words:_bad_words_kernel",
        "Bans bad_words",
        "apply_bad_words",
    ),
    _fallback(
        "grammar-bitmask",
        "sampling",
        "structured_outputs:_apply_grammar_bitmask_kernel",
        "Masks the tokens that a structured output forbids",
        "StructuredOutputsWorker.apply_grammar_bitmask",
    ),
    _fallback(
        "reasoning-markers",
        "sampling",
        "sample.thinking_budget:_update_committed_marker_cache_kernel",
        "Finds where reasoning last began and ended",
        "apply_thinking_budget",
    ),
    _fallback(
        "thinking-budget",
        "sampling",
        "sample.thinking_budget:_thinking_budget_kernel",
        "Ends reasoning once thinking_token_budget is spent",
        "apply_thinking_budget",
        "_load_effective_token",
    ),
    _fallback(
        "log-softmax",
        "sampling",
        "sample.logprob:_topk_log_softmax_kernel",
        "Computes log-probabilities",
        "compute_token_logprobs",
    ),
    _fallback(
        "ranks",
        "sampling",
        "sample.logprob:_ranks_kernel",
        "Ranks the token whose log-probability is reported",
        "compute_topk_scores",
    ),
    _fallback(
        "named-logprobs",
        "sampling",
        "sample.logprob:_fill_logprob_token_ids_kernel",
        "Lays out the tokens that logprob_token_ids names",
        "compute_topk_scores",
    ),
    _fallback(
        "prompt-logprobs",
        "sampling",
        "sample.prompt_logprob:_prompt_logprobs_token_ids_kernel",
        "Finds the tokens that prompt_logprobs scores",
        "get_prompt_logprobs_token_ids",
    ),
    *map(_decorator, ("jit", "autotune", "heuristics")),
    _in_library(
        "library-calls",
        "__call__",
        Wrap(Ref(f"{_INTERPRETER}:call_library_function")),
        "Lets an interpreted kernel call tl.sum and Triton's other functions written in Triton.",
    ),
    _in_library(
        "library-methods",
        "__get__",
        Add(Ref(f"{_INTERPRETER}:bind_library_function")),
        "The same where it calls them as a tensor's methods, as in x.sum().",
    ),
    Patch(
        id="runner.sampler-warm-up",
        target="vllm.sampling_params:SamplingParams.for_sampler_warmup",
        change=Wrap(Ref("vllm_fl.runner.warmup:warm_up_params")),
        versions=_V2_RUNNER,
        phase="worker",
        guard=off_cuda,
        why="Has the start try greedy requests and rarer options too, so that no request is first.",
        remove_when=_TORCH_PATH,
    ),
]
