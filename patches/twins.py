"""Twins: torch functions in place of the Triton kernels of vLLM's second model runner.

A twin goes by the shapes of the tensors that it is handed, so ``uses`` lists the functions that
launch its kernel, as well as the ``@triton.jit`` helpers whose work it repeats. Helpers that only
refused features reach (drafts drawn at random, float64 noise) are left out.

vLLM's ``register_kernels`` would make the same assignments, but out of the engine's sight, so
that they could be neither reported nor reverted.
"""

from dataclasses import replace

from patchkit import Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda

_RUNNER = "vllm.v1.worker.gpu"
_SECOND_RUNNER = ">=0.34"
_FEATURES = "vllm_fl.triton_fallbacks.features"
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


def _twin(name: str, kernel: str, job: str, *uses: str) -> Patch:
    """A twin without which no request can run. ``uses`` are names in the kernel's module."""
    module = f"{_RUNNER}.{kernel.partition(':')[0]}"
    return Patch(
        id=f"runner.twin-{name}",
        target=f"{_RUNNER}.{kernel}",
        change=Replace(Ref(f"vllm_fl.triton_fallbacks.registry:Twins.{name.replace('-', '_')}")),
        versions=_SECOND_RUNNER,
        phase="worker",
        guard=off_cuda,
        uses=[f"{module}:{symbol}" for symbol in uses],
        aliases=False,  # no release imports a kernel by name, and the search visits every module
        required=True,
        why=f"{job}, in torch instead of Triton.",
        remove_when=_TORCH_PATH,
    )


def _for_option(name: str, kernel: str, job: str, *uses: str) -> Patch:
    """A twin that only an option of the engine needs; see ``runner.refuse-options``."""
    return replace(_twin(name, kernel, job, *uses), required=False)


def _for_request(name: str, kernel: str, job: str, *uses: str) -> Patch:
    """A twin that only some requests need; see ``runner.refuse-requests``.

    It is global so that the front end, which turns such requests away, can learn its fate.
    """
    return replace(_for_option(name, kernel, job, *uses), phase="global")


PATCHES = [
    _twin(
        "apply-write",
        "buffer_utils:_apply_write_kernel",
        "Writes staged rows into the runner's tables",
        "StagedWriteTensor.apply_write",
        "FusedStagedWriter.apply",
        "_load_ptr",
    ),
    _twin(
        "gather-block-tables",
        "block_table:_gather_block_tables_kernel",
        "Collects the batch's block tables",
        "BlockTables.gather_block_tables",
        "_load_ptr",
    ),
    _twin(
        "slot-mappings",
        "block_table:_compute_slot_mappings_kernel",
        "Maps tokens to cache slots",
        "BlockTables.compute_slot_mappings",
        "_load_ptr",
    ),
    _twin(
        "prefill-inputs",
        "input_batch:_prepare_prefill_inputs_kernel",
        "Copies prompt tokens into the batch",
        "prepare_prefill_inputs",
    ),
    _twin(
        "positions",
        "input_batch:_prepare_pos_seq_lens_kernel",
        "Works out positions and sequence lengths",
        "prepare_pos_seq_lens",
    ),
    _twin(
        "decode-inputs",
        "input_batch:_combine_sampled_and_draft_tokens_kernel",
        "Copies the last drawn tokens into the batch",
        "combine_sampled_and_draft_tokens",
    ),
    _twin(
        "num-sampled",
        "input_batch:_get_num_sampled_and_rejected_kernel",
        "Counts the tokens that each request has drawn",
        "get_num_sampled_and_rejected",
    ),
    _twin(
        "post-update",
        "input_batch:_post_update_kernel",
        "Records a step's tokens in each request's state",
        "post_update",
    ),
    _twin(
        "temperature",
        "sample.gumbel:_temperature_kernel",
        "Divides the logits by the temperature",
        "apply_temperature",
    ),
    _twin(
        "gumbel-sample",
        "sample.gumbel:_gumbel_sample_kernel",
        "Draws a candidate from each block of the vocabulary",
        "gumbel_sample",
        *_NOISE,
    ),
    _twin(
        "gumbel-combine",
        "sample.gumbel:_gumbel_combine_kernel",
        "Picks the best of the blocks' candidates",
        "gumbel_sample",
    ),
    _for_option(
        "computed-tokens",
        "input_batch:_post_update_num_computed_tokens_kernel",
        "Counts the tokens of a step that samples none, as in pooling",
        "post_update_num_computed_tokens",
    ),
    replace(
        _for_option(
            "rope-positions",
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
        why="The same for the release whose kernel gets counts of tokens, and not their positions.",
        remove_when="vLLM 0.34 is no longer supported.",
    ),
    _for_option(
        "num-nans",
        "metrics.logits:_num_nans_kernel",
        "Counts NaNs for VLLM_COMPUTE_NANS_IN_LOGITS",
        "get_num_nans",
    ),
    _for_option(
        "trace-replay",
        "sample.trace_replay:_trace_replay_kernel",
        "Forces a trace's tokens for --enable-trace-replay",
        "apply_trace_tokens",
    ),
    _for_request("min-p", "sample.min_p:_min_p_kernel", "Applies min_p", "apply_min_p"),
    _for_request(
        "token-counts",
        "sample.penalties:_bincount_kernel",
        "Counts a request's tokens for its penalties",
        "bincount",
    ),
    _for_request(
        "penalties",
        "sample.penalties:_penalties_kernel",
        "Applies the repetition, frequency and presence penalties",
        "apply_penalties",
    ),
    _for_request(
        "logit-bias",
        "sample.logit_bias:_bias_kernel",
        "Applies logit_bias, allowed_token_ids and min_tokens",
        "apply_logit_bias",
    ),
    _for_request(
        "bad-words", "sample.bad_words:_bad_words_kernel", "Bans bad_words", "apply_bad_words"
    ),
    _for_request(
        "grammar-bitmask",
        "structured_outputs:_apply_grammar_bitmask_kernel",
        "Masks the tokens that a structured output forbids",
        "StructuredOutputsWorker.apply_grammar_bitmask",
    ),
    _for_request(
        "reasoning-markers",
        "sample.thinking_budget:_update_committed_marker_cache_kernel",
        "Finds where reasoning last began and ended",
        "apply_thinking_budget",
    ),
    _for_request(
        "thinking-budget",
        "sample.thinking_budget:_thinking_budget_kernel",
        "Ends reasoning once thinking_token_budget is spent",
        "apply_thinking_budget",
        "_load_effective_token",
    ),
    _for_request(
        "log-softmax",
        "sample.logprob:_topk_log_softmax_kernel",
        "Computes log-probabilities",
        "compute_token_logprobs",
    ),
    _for_request(
        "ranks",
        "sample.logprob:_ranks_kernel",
        "Ranks the token whose log-probability is reported",
        "compute_topk_scores",
    ),
    _for_request(
        "named-logprobs",
        "sample.logprob:_fill_logprob_token_ids_kernel",
        "Lays out the tokens that logprob_token_ids names",
        "compute_topk_scores",
    ),
    _for_request(
        "prompt-logprobs",
        "sample.prompt_logprob:_prompt_logprobs_token_ids_kernel",
        "Finds the tokens that prompt_logprobs scores",
        "get_prompt_logprobs_token_ids",
    ),
    Patch(
        id="runner.refuse-options",
        target=f"{_RUNNER}.sample.sampler:Sampler.__init__",
        change=Wrap(Ref(f"{_FEATURES}:refuse_options")),
        versions=_SECOND_RUNNER,
        phase="worker",
        guard=off_cuda,
        why="Stops the start, with the reason, if an option needs a twin that is not in place.",
        remove_when=_TORCH_PATH,
    ),
    Patch(
        id="runner.refuse-requests",
        target="vllm.v1.engine.input_processor:InputProcessor._validate_params",
        change=Wrap(Ref(f"{_FEATURES}:refuse_request")),
        versions=_SECOND_RUNNER,
        guard=off_cuda,
        why="Turns away a request that needs a twin that is not in place; it would end the engine.",
        remove_when=_TORCH_PATH,
    ),
    Patch(
        id="runner.sampler-warm-up",
        target="vllm.sampling_params:SamplingParams.for_sampler_warmup",
        change=Wrap(Ref(f"{_FEATURES}:trim_warm_up")),
        versions=_SECOND_RUNNER,
        phase="worker",
        guard=off_cuda,
        why="Memory profiling tries every sampling feature; this leaves out those without a twin.",
        remove_when=_TORCH_PATH,
    ),
]
