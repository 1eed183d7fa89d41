"""Speculative decoding, for devices without Triton."""

from typing import Any

from patchkit import Patch, Ref, Replace, Wrap, WrapCall
from vllm_fl.guards import off_cuda

from .waivers import ANSWER_IS_OURS

_OURS = "vllm_fl.triton_fallbacks"
_DRAFTS = "vllm.v1.worker.gpu.spec_decode"
_HEAD = f"{_DRAFTS}.target_dependent_ar.speculator"
_NGRAM = f"{_DRAFTS}.ngram.speculator"
_V1_SAMPLER = "vllm.v1.sample.rejection_sampler"
_PROPOSERS = ("vllm.v1.spec_decode.llm_base_proposer", "vllm.v1.spec_decode.eagle")
_PROPOSER_KERNELS = "vllm.v1.spec_decode.utils"


def _patch(
    name: str,
    target: str | tuple[str, ...],
    change: Replace | Wrap | WrapCall,
    versions: str,
    why: str,
    *uses: str,
    needed_for: str,
    probe: str | None = None,
    **more: Any,
) -> Patch:
    return Patch(
        id=f"drafts.{name}",
        target=target,
        change=change,
        versions=versions,
        phase="worker",
        guard=off_cuda,
        uses=uses,
        aliases=False,
        needed_for=needed_for,
        probe=Ref(f"vllm_fl.probes.{probe}") if probe else None,
        why=why,
        remove_when="vLLM has a path without Triton that a platform can choose.",
        **more,
    )


def _fallback(
    name: str,
    needed_for: str,
    kernel: str | tuple[str, ...],
    job: str,
    *uses: str,
    versions: str = ">=0.34",
) -> Patch:
    attribute = name.replace("-", "_")
    change = Replace(Ref(f"vllm_fl.triton_fallbacks.registry:Fallbacks.{attribute}"))
    probe = f"{'runner' if versions == '>=0.34' else 'sampling'}:fallbacks.{attribute}"
    why = f"{job}, in torch instead of Triton."
    return _patch(
        f"twin-{name}", kernel, change, versions, why, *uses, needed_for=needed_for, probe=probe
    )


def _in_proposer(name: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for module in _PROPOSERS)


_ANY = "speculative decoding without Triton"
_NGRAMS, _HEADS = "n-gram drafts without Triton", "a draft head without Triton"
_KEEPS = "Keeps the drafts that the model would have drawn, in torch instead of Triton."
_NEXT_TOKENS = "Finds the token from which each request's drafts go on"
_LAST_KEPT = "Finds each request's last kept token"

_V2_RUNNER = [
    _fallback(
        "draft-rows",
        _ANY,
        "vllm.v1.worker.gpu.input_batch:_expand_idx_mapping_kernel",
        "Gives each row of logits its request",
        "vllm.v1.worker.gpu.input_batch:expand_idx_mapping",
    ),
    _fallback(
        "gather-drafts",
        _ANY,
        f"{_DRAFTS}.rejection_sampler:_gather_draft_sampled_kernel",
        "Collects the drafts that a step has scored",
        f"{_DRAFTS}.rejection_sampler:gather_draft_sampled",
    ),
    _fallback(
        "flatten-sampled",
        _ANY,
        f"{_DRAFTS}.rejection_sampler:_flatten_sampled_kernel",
        "Lines the kept tokens up with their logits",
        f"{_DRAFTS}.rejection_sampler:RejectionSampler._get_logprobs_tensors",
    ),
    _patch(
        "verify",
        f"{_DRAFTS}.rejection_sampler:rejection_sample",
        Replace(Ref(f"{_OURS}.rejection_sampler:verify")),
        ">=0.34",
        _KEEPS,
        f"{_DRAFTS}.rejection_sampler_utils:_rejection_kernel",
        f"{_DRAFTS}.rejection_sampler_utils:_resample_kernel",
        needed_for=_ANY,
        probe="sampling:rejection_sampling_v2",
    ),
    _fallback(
        "ngram-scan",
        _NGRAMS,
        f"{_NGRAM}:_ngram_scan_kernel",
        "Looks for the request's last tokens among its earlier ones",
        f"{_NGRAM}:NgramGPUSpeculator.propose",
    ),
    _fallback(
        "ngram-drafts",
        _NGRAMS,
        f"{_NGRAM}:_ngram_finalize_kernel",
        "Drafts what followed the best match",
        f"{_NGRAM}:NgramGPUSpeculator.propose",
    ),
    _patch(
        "ngram-triton-check",
        f"{_NGRAM}:HAS_TRITON",
        Replace(True),
        ">=0.34",
        "The n-gram drafter refuses to start without Triton, although its kernels have fallbacks.",
        needed_for="n-gram drafts",
        waive=ANSWER_IS_OURS,
    ),
    _fallback(
        "head-first-inputs",
        _HEADS,
        f"{_HEAD}:_prepare_prefill_inputs_kernel",
        "Hands a draft head the tokens that were kept",
        f"{_HEAD}:prepare_prefill_inputs",
    ),
    _fallback(
        "head-second-inputs",
        _HEADS,
        f"{_HEAD}:_prepare_decode_inputs_kernel",
        "Hands a draft head its first draft",
        f"{_HEAD}:TargetDependentARSpeculator._prepare_decode_inputs",
    ),
    _fallback(
        "head-next-inputs",
        _HEADS,
        f"{_HEAD}:_update_draft_inputs_kernel",
        "Records a later draft, and hands it to the head",
        f"{_HEAD}:update_draft_inputs",
    ),
]

_V1_RUNNER = [
    _patch(
        "verify-probabilities",
        f"{_V1_SAMPLER}:rejection_sample",
        Replace(Ref(f"{_OURS}.rejection_sampler:verify_probabilities")),
        ">=0.13,<0.16",
        _KEEPS,
        needed_for=_ANY,
        probe="sampling:rejection_sampling_v1",
    ),
    _patch(
        "verify-logits",
        f"{_V1_SAMPLER}:rejection_sample",
        Replace(Ref(f"{_OURS}.rejection_sampler:verify_logits")),
        ">=0.16,<0.34",
        _KEEPS,
        needed_for=_ANY,
        probe="sampling:rejection_sampling_v1",
    ),
    _patch(
        "expand",
        f"{_V1_SAMPLER}:expand_batch_to_tokens",
        Replace(Ref(f"{_OURS}.rejection_sampler:expand_batch_to_tokens")),
        ">=0.13,<0.34",
        "Repeats a request's sampling setting for each draft, in torch instead of Triton.",
        f"{_V1_SAMPLER}:expand_kernel",
        needed_for=_ANY,
        probe="sampling:expand",
    ),
    _patch(
        "bad-words",
        f"{_V1_SAMPLER}:apply_bad_words_with_drafts",
        Wrap(Ref(f"{_OURS}.rejection_sampler:ban_for_every_request")),
        ">=0.13,<0.14",
        "After a request without bad words, vLLM bans the next one's in the wrong rows.",
        needed_for="speculative decoding",
        probe="sampling:bad_words_with_drafts",
    ),
    _fallback(
        "next-tokens",
        _HEADS,
        _in_proposer("eagle_prepare_next_token_padded_kernel"),
        _NEXT_TOKENS,
        versions=">=0.13,<0.30",
    ),
    _fallback(
        "last-kept",
        _HEADS,
        _in_proposer("eagle_prepare_inputs_padded_kernel"),
        _LAST_KEPT,
        versions=">=0.13,<0.14",
    ),
    _fallback(
        "last-kept-and-rejected",
        _HEADS,
        _in_proposer("eagle_prepare_inputs_padded_kernel"),
        f"{_LAST_KEPT}, and counts the rejected",
        versions=">=0.14,<0.30",
    ),
    _patch(
        "next-tokens",
        f"{_PROPOSERS[0]}:SpecDecodeBaseProposer.prepare_next_token_ids_padded",
        WrapCall(
            "_eagle_prepare_next_token_padded", Ref(f"{_OURS}.spec_decode:launch_next_tokens")
        ),
        ">=0.30,<0.34",
        f"{_NEXT_TOKENS}, in torch instead of Triton.",
        f"{_PROPOSER_KERNELS}:eagle_prepare_next_token_padded_kernel",
        needed_for=_HEADS,
        probe="sampling:draft_head",
    ),
    _patch(
        "last-kept",
        f"{_PROPOSERS[0]}:SpecDecodeBaseProposer.prepare_inputs_padded",
        WrapCall("_eagle_prepare_inputs_padded", Ref(f"{_OURS}.spec_decode:launch_last_kept")),
        ">=0.30,<0.34",
        f"{_LAST_KEPT}, in torch instead of Triton.",
        f"{_PROPOSER_KERNELS}:eagle_prepare_inputs_padded_kernel",
        needed_for=_HEADS,
        probe="sampling:draft_head",
    ),
    _patch(
        "advance",
        _in_proposer("eagle_step_update_slot_mapping_and_metadata"),
        Replace(Ref(f"{_OURS}.spec_decode:advance")),
        ">=0.18,<0.34",
        "Moves a draft head on by one position, in torch instead of Triton.",
        f"{_PROPOSER_KERNELS}:eagle_step_slot_mapping_metadata_kernel",
        needed_for=_HEADS,
        probe="sampling:advance",
    ),
]

PATCHES = [*_V2_RUNNER, *_V1_RUNNER]
