"""Probes for the fallbacks of Model Runner V2's kernels. The oracle is the kernel itself.

An engine drives the kernels as vLLM really launches them. What it seldom reaches gets random
inputs, on an alphabet so small that sequences often match.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import SamplingParams

from vllm_fl.probes import checkpoints, engines, spec_decode
from vllm_fl.probes.compare import ROUNDS, compare_function, fallback_probe, integers, repeated

_RUNNER = "vllm.v1.worker.gpu"
_VOCAB = 1100  # more than one block of the sampling kernels, and no multiple of 32


def _vllm(name: str) -> Any:
    """Resolve a name in Model Runner V2's package, which older releases lack."""
    return pkgutil.resolve_name(f"{_RUNNER}.{name}")


def _engine() -> None:
    options: list[dict[str, Any]] = [
        dict(temperature=0, logprobs=3, prompt_logprobs=2),
        dict(temperature=0.7, seed=2**40 + 5, min_p=0.6, top_k=20, top_p=0.9),
        dict(seed=-3, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=-0.2),
        dict(logit_bias={0: 2.0, 9: -1.5}, min_tokens=3, stop_token_ids=[9, 11]),
        dict(allowed_token_ids=[0, 40, 1099], logprob_token_ids=[4, 5, 6, 7, 8]),
    ]
    params = [SamplingParams(max_tokens=4, detokenize=False, **option) for option in options]
    with engines.scratch() as folder:
        model = checkpoints.tiny("gemma3", folder, vocab_size=_VOCAB)
        llm = engines.start(model, max_model_len=128, max_num_seqs=4, max_num_batched_tokens=32)
        engines.generate(llm, checkpoints.random_prompts(5, 70, 12, 1, 9), params)


def engine_with_drafts(method: str) -> None:
    """Run an engine with speculative decoding. The last request reaches the end of the context."""
    options: list[dict[str, Any]] = [
        dict(temperature=0, logprobs=1),
        dict(seed=1, frequency_penalty=0.5),
        {},
    ]
    params = [SamplingParams(max_tokens=7, ignore_eos=True, **each) for each in options]
    sizes = dict(max_model_len=48, max_num_seqs=4, max_num_batched_tokens=24)
    with engines.scratch() as folder:
        model = spec_decode.target("llama", folder)
        is_ngram = method == "ngram"
        config = dict(spec_decode.NGRAM) if is_ngram else spec_decode.eagle(model, folder / "head")
        llm = engines.start(model, speculative_config=config, **sizes)
        prompts = checkpoints.random_prompts(1, 12, 41, vocab=len(spec_decode.PIECES))
        engines.generate(llm, prompts, params)


_ngrams, _eagle = partial(engine_with_drafts, "ngram"), partial(engine_with_drafts, "eagle")


class _Batch:
    """Random runner state for a batch of four out of five requests.

    Each request has one row of logits, and one more for each draft token.
    """

    def __init__(self, most_drafts: int) -> None:
        self.requests, counts = torch.randperm(5)[:4], integers(1, most_drafts + 2, 4)
        self.holes = self.requests.where(torch.rand(4) < 0.7, -1)
        self.bounds = F.pad(counts.cumsum(0), (1, 0)).int()
        self.rows = self.requests.repeat_interleave(counts)
        self.local = torch.cat([torch.arange(int(count)) for count in counts]).int()
        self.starts = F.pad((counts + integers(0, 3, 4)).cumsum(0), (1, 0)).int()
        self.history, self.prompt_len = integers(0, 3, 5, 24), integers(1, 8, 5)
        self.total_len = self.prompt_len + integers(0, 12, 5)
        self.fed = integers(0, 3, len(self.rows))

    def logits(self) -> Tensor:
        return torch.randn(len(self.rows), 70)


def _random(driver: Callable[[_Batch], object], drafts: bool = True) -> Callable[[], object]:
    return repeated(lambda: [driver(_Batch(most)) for most in ((0, 3) if drafts else (0,))])


def _bad_words(batch: _Batch) -> None:
    words, offsets = integers(0, 3, 5, 16), F.pad(integers(1, 4, 5, 4).cumsum(1), (1, 0)).int()
    state = (batch.history, batch.prompt_len, batch.total_len, batch.fed, batch.local)
    _vllm("sample.bad_words:apply_bad_words")(
        batch.logits(), batch.rows, words, offsets, integers(0, 5, 5), *state, 4
    )


def _token_counts(batch: _Batch) -> None:
    state = (integers(0, 70, 5, 24), batch.prompt_len, batch.total_len)
    counts = (integers(0, 9, 5, 3), integers(0, 9, 5, 70))
    _vllm("sample.penalties:bincount")(batch.requests, *state, *counts, 24)


def _logit_bias(batch: _Batch) -> None:
    def listed() -> tuple[Tensor, Tensor]:
        return integers(0, 3, 5), torch.stack([torch.randperm(4) for _ in range(5)]).int()

    (num_stops, stops), positions = listed(), integers(0, 4, len(batch.rows)).long()
    lists = (*listed(), *listed(), torch.randn(5, 4), integers(0, 9, 5), num_stops)
    _vllm("sample.logit_bias:apply_logit_bias")(
        batch.logits(), batch.rows, positions, *lists, integers(0, 2, 5), stops, True
    )


def _thinking(batch: _Batch) -> None:
    cached = [torch.full((5,), start, dtype=torch.int32) for start in (-1, -1, 0)]
    natural_end = [2] * int(integers(2, 4))
    markers = [torch.tensor(m, dtype=torch.int32) for m in ([0, 1], natural_end, [1, 2, 0])]
    budget = integers(-1, 4, 5)
    for more in (0, 1, 4):
        state = (budget, batch.history, batch.total_len + more, batch.fed, batch.local)
        _vllm("sample.thinking_budget:apply_thinking_budget")(
            batch.logits(), batch.requests, batch.rows, *state, *cached, *markers
        )


def _trace(batch: _Batch) -> None:
    state = (batch.history, integers(0, 12, 5), batch.total_len, batch.prompt_len)
    _vllm("sample.trace_replay:apply_trace_tokens")(integers(5, 9, 4).long(), batch.holes, *state)


def _gumbel(batch: _Batch) -> None:
    heat, seeds = torch.tensor([0, 0.5, 1, 2, 9]), torch.randint(-(2**62), 2**62, (5,))
    _vllm("sample.gumbel:gumbel_sample")(
        batch.logits(), batch.holes, heat, seeds, integers(0, 4, 4).long(), True, False
    )


def _nans(batch: _Batch) -> None:
    logits = batch.logits()
    _vllm("metrics.logits:get_num_nans")(logits.where(torch.rand_like(logits) < 0.9, torch.nan))


def _post_update(batch: _Batch) -> None:
    most = int(batch.local.max()) + 1
    state = (integers(0, 9, 5), integers(0, 9, 5, 1).long(), integers(0, 9, 5, 3))
    outcome = (integers(0, 3, 4, most).long(), integers(0, most + 1, 4), integers(0, most, 4))
    drafts = (integers(0, 9, 4, 3).long(), integers(0, 9, 5, 3).long()) if most > 1 else ()
    _vllm("input_batch:post_update")(
        batch.holes, *state, *outcome, batch.starts, batch.history, batch.total_len, *drafts
    )


def _computed_tokens(batch: _Batch) -> None:
    update = _vllm("input_batch:post_update_num_computed_tokens")
    update(batch.requests, integers(0, 9, 5), batch.starts)


def _decode_inputs(batch: _Batch) -> None:
    last, guesses = integers(0, 9, 5, 1).long(), integers(0, 9, 5, 3).long()
    lengths = (batch.starts, integers(4, 12, 4), batch.prompt_len)
    _vllm("input_batch:combine_sampled_and_draft_tokens")(
        integers(9, 99, 30), batch.requests, last, *lengths, guesses, batch.bounds, len(batch.rows)
    )


def _rope_positions(batch: _Batch) -> None:
    planned, axes = integers(0, 99, 15, 24), torch.zeros(3, 25, dtype=torch.int64)
    lookup = (planned, 3 * 24, 24, integers(-5, 5, 5), batch.requests, batch.starts)
    _vllm("mm.rope:_prepare_rope_positions_kernel")[4,](
        axes, 25, *lookup, batch.prompt_len, integers(0, 12, 24).long(), BLOCK_SIZE=4, NUM_DIMS=3
    )


def _grammar(batch: _Batch) -> None:
    stride = int(batch.local.max()) + 1
    indices = (torch.randperm(4)[:2, None] * stride + torch.arange(stride)).flatten().int()
    masks = (indices, batch.bounds, integers(-(2**31), 2**31 - 1, len(indices), 3))
    kernel = _vllm("structured_outputs:_apply_grammar_bitmask_kernel")
    older = dict(BLOCK_SIZE=128) if "BLOCK_SIZE" in kernel.arg_names else {}
    kernel[len(indices), 1](batch.logits(), 70, *masks, 3, 70, MASK_STRIDE=stride, **older)


def _ngram_kernels(batch: _Batch) -> None:
    scratch, drafts = torch.zeros(5, 3, dtype=torch.int64), integers(0, 9, 5, 3).long()
    state = (batch.history, 24, batch.requests, batch.total_len, integers(0, 3, 4))
    speculator = _vllm("spec_decode.ngram.speculator")
    speculator._ngram_scan_kernel[4, 3](*state, scratch, 3, 24, 2, 4, 4, 8)
    last = integers(0, 9, 5).long()
    speculator._ngram_finalize_kernel[4,](*state, last, scratch, 3, drafts, 24, 3, 3, 4, 4)


_DRIVERS: dict[str, list[Callable[[], object]]] = {
    "apply_write": [_engine],
    "gather_block_tables": [_engine],
    "slot_mappings": [_engine],
    "prefill_inputs": [_engine, _eagle],
    "positions": [_engine],
    "decode_inputs": [_ngrams, _random(_decode_inputs)],
    "num_sampled": [_engine, _ngrams],
    "post_update": [_ngrams, _random(_post_update)],
    "computed_tokens": [_random(_computed_tokens)],
    "rope_positions": [_random(_rope_positions)],
    "temperature": [_engine],
    "gumbel_sample": [_engine, _random(_gumbel, drafts=False)],
    "gumbel_combine": [_engine],
    "num_nans": [_random(_nans)],
    "trace_replay": [_random(_trace)],
    "min_p": [_engine],
    "token_counts": [_engine, _random(_token_counts)],
    "penalties": [_engine, _ngrams],
    "logit_bias": [_engine, _random(_logit_bias)],
    "bad_words": [_engine, _random(_bad_words)],
    "grammar_bitmask": [_random(_grammar)],
    "reasoning_markers": [_random(_thinking)],
    "thinking_budget": [_random(_thinking)],
    "ranks": [_engine],
    "named_logprobs": [_engine],
    "prompt_logprobs": [_engine],
    "log_softmax": [_engine],
    "draft_rows": [_ngrams],
    "gather_drafts": [_ngrams],
    "flatten_sampled": [_ngrams],
    "ngram_scan": [_ngrams, _random(_ngram_kernels)],
    "ngram_drafts": [_ngrams, _random(_ngram_kernels)],
    "head_first_inputs": [_eagle],
    "head_second_inputs": [_eagle],
    "head_next_inputs": [_eagle],
}

fallbacks = SimpleNamespace(
    **{name: fallback_probe(name, *each) for name, each in _DRIVERS.items()}
)
"""The probe of each fallback, under its name in ``Fallbacks``."""


def rope_positions_from_counts() -> None:
    """Probe: the M-RoPE positions match those of vLLM 0.34's kernel."""
    torch.manual_seed(0)
    for batch in (_Batch(3) for _ in range(ROUNDS)):
        state = SimpleNamespace(
            positions=torch.zeros(3, 25, dtype=torch.int64),
            prefill_positions=SimpleNamespace(gpu=integers(0, 99, 15, 24)),
            prefill_delta=SimpleNamespace(gpu=integers(-5, 5, 5)),
            num_dims=3,
            max_model_len=24,
        )
        lengths = (batch.starts, batch.prompt_len + 6, integers(0, 16, 5))
        target = f"{_RUNNER}.mm.rope:RopeState.prepare_positions"
        compare_function(target, state, batch.requests, *lengths)
