"""Runs the twins of speculative decoding beside vLLM's kernels, as ``oracle`` does the others."""

import collections
import json
import pkgutil
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm import SamplingParams

from support import drafts, engines, oracle
from support.oracle import effective, integers
from vllm_fl.triton_fallbacks.drafts import proposer, verdict
from vllm_fl.triton_fallbacks.launch import Twin
from vllm_fl_patches import PATCHES

CHANCES = torch.tensor([[0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.7, 0], [0, 0.6, 0, 0.4]])
GUESSES = [0, 2]


def drive_engines():
    """The last request runs into the end of the context, where a head's positions stop."""
    settings = [dict(temperature=0, logprobs=1), dict(seed=1, frequency_penalty=0.5), {}]
    params = [SamplingParams(max_tokens=7, ignore_eos=True, **each) for each in settings]
    sizes = dict(max_model_len=48, max_num_seqs=4, max_num_batched_tokens=24)
    with tempfile.TemporaryDirectory() as folder:
        model = drafts.target("llama", folder)
        for config in (dict(drafts.NGRAM), drafts.eagle(model, f"{folder}/head")):
            with engines.running(model, speculative_config=config, **sizes) as llm:
                engines.generate(llm, drafts.prompts(1, 12, 41), params)


def drive_rare_cases():
    """Rows with drafts, on an alphabet so small that sequences often match."""
    from vllm.v1.worker.gpu import input_batch, structured_outputs
    from vllm.v1.worker.gpu.sample import bad_words
    from vllm.v1.worker.gpu.sample import thinking_budget as thinking
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator

    requests, counts = torch.randperm(5)[:3], integers(1, 5, 3)
    bounds, count = F.pad(counts.cumsum(0), (1, 0)).int(), int(counts.sum())
    rows, local = input_batch.expand_idx_mapping(requests, count, bounds, 4)
    history, prompt_len = integers(0, 3, 5, 24), integers(1, 8, 5)
    total_len, fed = prompt_len + integers(0, 12, 5), integers(0, 3, count)

    words, offsets = integers(0, 3, 5, 16), F.pad(integers(1, 4, 5, 4).cumsum(1), (1, 0)).int()
    state = (integers(0, 5, 5), history, prompt_len, total_len, fed, local)
    bad_words.apply_bad_words(torch.randn(count, 70), rows, words, offsets, *state, 4)

    cached = [torch.full((5,), start, dtype=torch.int32) for start in (-1, -1, 0)]
    markers = [torch.tensor(m, dtype=torch.int32) for m in ([0, 1], [2, 2], [1, 2, 0])]
    state = (integers(-1, 3, 5), history, total_len, fed, local, *cached, *markers)
    thinking.apply_thinking_budget(torch.randn(count, 70), requests, rows, *state)

    masks = (torch.tensor([8, 9, 10, 11, 0, 1, 2, 3]).int(), bounds, integers(-99, 2**31 - 1, 8, 3))
    structured_outputs._apply_grammar_bitmask_kernel[8, 1](
        torch.randn(count, 70), 70, *masks, 3, 70, MASK_STRIDE=4
    )

    starts = F.pad((counts + integers(0, 3, 3)).cumsum(0), (1, 0)).int()
    last, guesses = integers(0, 9, 5, 1).long(), integers(0, 9, 5, 3).long()
    lengths = (starts, integers(4, 12, 3), prompt_len)
    input_batch.combine_sampled_and_draft_tokens(
        integers(9, 99, 20), requests, last, *lengths, guesses, bounds, count
    )

    holes = requests.where(torch.rand(3) < 0.7, -1)
    outcome = (integers(0, 3, 3, 4).long(), integers(0, 5, 3), integers(0, 3, 3), starts)
    input_batch.post_update(
        *(holes, integers(0, 9, 5), last, integers(0, 9, 5, 3), *outcome, history, total_len),
        *(integers(0, 9, 3, 3).long(), guesses),
    )

    scratch = torch.zeros(5, 3, dtype=torch.int64)
    state = (history, 24, requests, total_len, integers(0, 3, 3))
    speculator._ngram_scan_kernel[3, 3](*state, scratch, 3, 24, 2, 4, 4, 8)
    speculator._ngram_finalize_kernel[3,](
        *state, last.view(-1), scratch, 3, guesses, 24, 3, 3, 4, 4
    )


def compare_verdicts(theirs, ours):
    """``theirs(logits, drafts, temperatures)`` gives each request's tokens.

    Greedy ones must be equal. The two draw in different ways, so the others are equal only in
    distribution.
    """
    for counts in [(0,) * 5, *[(3, 0, 1, 2, 3)] * 6]:
        guesses = [integers(0, 2, count).tolist() for count in counts]
        case = (torch.randn(sum(counts) + 5, 2), guesses, torch.zeros(5))
        assert ours(*case) == theirs(*case)
        effective["greedy"] += any(len(tokens) > 2 for tokens in ours(*case))
    count = 160
    case = (CHANCES.log().repeat(count, 1), [GUESSES] * count, torch.ones(count))
    chances = {(1,): 0.3, (2,): 0.2, (0, 0): 0.05, (0, 1): 0.1, (0, 2, 1): 0.21, (0, 2, 3): 0.14}
    for verify in (theirs, ours):
        seen = collections.Counter(map(tuple, verify(*case)))
        assert seen.keys() == chances.keys()
        statistic = sum((seen[key] - p * count) ** 2 / (p * count) for key, p in chances.items())
        assert statistic < 20.5, seen  # Pearson's, at one in a thousand
        effective["sampled"] += 1


def second_verdict(verify, logits, guesses, temperatures):
    counts = torch.tensor([len(each) + 1 for each in guesses])
    bounds, requests = F.pad(counts.cumsum(0), (1, 0)).int(), torch.arange(len(counts))
    rows = requests.repeat_interleave(counts)
    local = (torch.arange(len(rows)) - bounds[rows]).int()
    fed = torch.tensor([token for each in guesses for token in (1, *each)]).int()
    arguments = (fed, bounds, local.long() + 7, requests, rows, local, temperatures, requests * 77)
    sampled, kept = verify(logits, None, *arguments, 3)
    return [row[:count].tolist() for row, count in zip(sampled, kept, strict=True)]


def first_verdict(verify, takes_logits, logits, guesses, temperatures):
    counts = [len(each) for each in guesses]
    is_last = torch.tensor([step == count for count in counts for step in range(count + 1)])
    greedy = not temperatures.any()
    chances = logits.softmax(dim=1)
    bonus = chances.argmax(1, keepdim=True) if greedy else chances.multinomial(1)
    sampling = SimpleNamespace(
        all_greedy=greedy, all_random=not greedy, temperature=temperatures, generators={}
    )
    fed = torch.tensor([token for each in guesses for token in each]).int()
    ends = torch.tensor(counts).cumsum(0).int()
    scores = (logits if takes_logits else chances)[~is_last]
    sampled = verify(fed, counts, max(counts), ends, None, scores, bonus[is_last].int(), sampling)
    return [row[row >= 0].tolist() for row in sampled]


def both(name, theirs, ours, *arguments):
    copies = oracle.mapped(oracle.clone, arguments)
    torch.testing.assert_close((ours(*copies), copies), (theirs(*arguments), arguments))
    effective[name] += 1


def second_runner():
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    compare_verdicts(*(partial(second_verdict, f) for f in (rejection_sample, verdict.verify)))
    kernels = [p for p in PATCHES if ".twin-" in p.id and "vllm.v1.worker.gpu" in p.target]
    oracle.pairs.extend(map(oracle.Both, kernels))
    Twin.__getitem__ = oracle.run_both
    drive_engines()
    for _ in range(12):
        drive_rare_cases()


def first_runner():
    from vllm.v1.sample import rejection_sampler as sampler
    from vllm.v1.spec_decode import utils

    takes_logits = "target_logits" in sampler.rejection_sample.__code__.co_varnames
    ours = verdict.verify_logits if takes_logits else verdict.verify_probabilities
    compare_verdicts(
        *(partial(first_verdict, f, takes_logits) for f in (sampler.rejection_sample, ours))
    )

    def kernel(name, function, *arguments):
        real = pkgutil.resolve_name(f"{utils.__name__}:{name}")
        both(name, real[4,], Twin(real, function)[4,], *arguments)

    for _ in range(12):
        ends, out = integers(0, 4, 4).cumsum(0).int(), partial(integers, 0, 9, 4)
        expanding = (sampler.expand_batch_to_tokens, verdict.expand_batch_to_tokens)
        both("expand", *expanding, integers(0, 3, 4).float(), ends, int(ends[-1]), 0, 1)
        state = (integers(-1, 4, 4, 3), torch.rand(4) < 0.3, out(), out(), out(), 3, 3, 4, 3, 4)
        kernel("eagle_prepare_next_token_padded_kernel", proposer.next_tokens, *state)
        state = (ends, integers(0, 4, 4), integers(1, 5, 5).cumsum(0).int(), out())
        name = "eagle_prepare_inputs_padded_kernel"
        if len(getattr(utils, name).arg_names) == len(state) + 1:
            kernel(name, proposer.last_kept, *state, 4)
        else:
            kernel(name, proposer.last_kept_and_rejected, *state, out(), 4)
        if advance := getattr(utils, "eagle_step_update_slot_mapping_and_metadata", None):
            state = (integers(6, 12, 4).long(), integers(1, 50, 4, 3), integers(9, 13, 4), 4, 12)
            both("advance", advance, proposer.advance, *state, out(), integers(0, 9, 7).long(), 6)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"first": first_runner, "second": second_runner}[sys.argv[1]]()
    print("RESULT", json.dumps(effective))
