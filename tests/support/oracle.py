"""Runs each twin beside vLLM's own kernel, under Triton's interpreter.

A script, because the interpreter must be chosen before Triton is imported. It prints, for each
twin, how many launches wrote something; a disagreement raises.
"""

import collections
import json
import pkgutil
import sys
import tempfile
import types
from functools import partial

import torch
from vllm import SamplingParams

from support import engines, models
from vllm_fl.triton_fallbacks import block_tables
from vllm_fl.triton_fallbacks.launch import Twin
from vllm_fl_patches import PATCHES

VOCAB = 1100  # more than one block of the sampling kernels, and no multiple of 32
effective = collections.Counter()
launched = set()
pairs = []


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors(value):
    found = []
    mapped(found.append, value)
    return found


def clone(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def pointers(value):
    if isinstance(value, list):
        return torch.tensor([t.data_ptr() for t in value], dtype=torch.uint64)
    return value


class Both:
    """Made before the patch lands, while its target is still the kernel."""

    def __init__(self, patch):
        self.name, self.target = patch.id, patch.target
        self.kernel = pkgutil.resolve_name(self.target)

    @property
    def twin(self):
        return pkgutil.resolve_name(self.target)

    def launch(self, grid, *args, **kwargs):
        before, ours = mapped(clone, args), mapped(clone, args)
        self.twin._launch(grid, *ours, **kwargs)
        # Meta tensors have no values, so a twin that reads one back raises here.
        self.twin._launch(grid, *mapped(lambda t: t.to("meta"), args), **kwargs)
        self.kernel[grid](*map(pointers, args), **kwargs)
        torch.testing.assert_close(
            tensors(ours), tensors(args), equal_nan=True, msg=lambda m: f"{self.name}: {m}"
        )
        states = zip(tensors(before), tensors(args), strict=True)
        effective[self.name] += any(not torch.equal(a, b) for a, b in states)


def pair_of(twin):
    (pair,) = (pair for pair in pairs if pair.twin is twin)
    return pair


def run_both(twin, grid):
    return partial(pair_of(twin).launch, grid)


def note_only(twin, grid):
    launched.add(pair_of(twin).name)
    return partial(twin._launch, grid)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def drive_an_engine():
    options = [
        dict(temperature=0, logprobs=3, prompt_logprobs=2),
        dict(temperature=0.7, seed=2**40 + 5, min_p=0.6, top_k=20, top_p=0.9),
        dict(seed=-3, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=-0.2),
        dict(logit_bias={0: 2.0, 9: -1.5}, min_tokens=3, stop_token_ids=[9, 11]),
        dict(allowed_token_ids=[0, 40, 1099], logprob_token_ids=[4, 5, 6, 7, 8]),
    ]
    params = [SamplingParams(max_tokens=4, detokenize=False, **option) for option in options]
    with tempfile.TemporaryDirectory() as folder:
        model = models.tiny("gemma3", folder, vocab_size=VOCAB)
        sizes = dict(max_model_len=128, max_num_seqs=4, max_num_batched_tokens=32)
        with engines.running_tiny(model, **sizes) as llm:
            engines.generate(llm, models.random_prompts(5, 70, 12, 1, 9), params)
            compare_needs(llm)


def compare_needs(llm):
    """Each field launches, beyond a plain request's twins, just those that we hold it to need."""
    from vllm_fl.triton_fallbacks.features import NEEDS

    def launches(**option):
        launched.clear()
        params = SamplingParams(max_tokens=1, temperature=0.5, detokenize=False, **option)
        engines.generate(llm, [[3, 4, 5]], params)
        return set(launched)

    Twin.__getitem__ = note_only
    plain = launches(stop_token_ids=[9])
    assert plain == {patch.id for patch in PATCHES if patch.id in effective and patch.required}
    for field, value in dict(
        min_p=0.1,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        presence_penalty=0.1,
        logit_bias={1: 1.0},
        allowed_token_ids=[1],
        min_tokens=1,
        _bad_words_token_ids=[[1]],
        logprobs=0,
        logprob_token_ids=[1],
        prompt_logprobs=0,
        prompt_logprob_token_ids=[[1], [2]],
    ).items():
        assert launches(stop_token_ids=[9], **{field: value}) - plain == set(NEEDS[field]), field
    Twin.__getitem__ = run_both


def drive_rare_cases():
    """What an engine seldom reaches, on an alphabet so small that sequences often match."""
    from vllm.v1.worker.gpu import input_batch, structured_outputs
    from vllm.v1.worker.gpu.metrics import logits as metrics
    from vllm.v1.worker.gpu.mm import rope
    from vllm.v1.worker.gpu.sample import bad_words, gumbel, logit_bias, penalties
    from vllm.v1.worker.gpu.sample import thinking_budget as thinking
    from vllm.v1.worker.gpu.sample import trace_replay as trace

    rows, zeros = torch.randperm(5)[:4], torch.zeros(4, dtype=torch.int32)
    holes = rows.where(torch.rand(4) < 0.7, -1)
    history, prompt_len = integers(0, 3, 5, 24), integers(1, 8, 5)
    total_len = prompt_len + integers(0, 12, 5)

    def logits():
        return torch.randn(4, 70)

    words, lengths = integers(0, 3, 5, 16), integers(1, 4, 5, 4)
    offsets = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).int()
    state = (history, prompt_len, total_len, zeros, zeros)
    bad_words.apply_bad_words(logits(), rows, words, offsets, integers(0, 5, 5), *state, 4)

    counts = (integers(0, 9, 5, 3), integers(0, 9, 5, 70))
    penalties.bincount(rows, integers(0, 70, 5, 24), prompt_len, total_len, *counts, 24)

    def listed():
        return integers(0, 3, 5), torch.stack([torch.randperm(4) for _ in range(5)]).int()

    (num_stops, stops), positions = listed(), integers(0, 4, 4).long()
    lists = (*listed(), *listed(), torch.randn(5, 4), integers(0, 9, 5), num_stops)
    logit_bias.apply_logit_bias(logits(), rows, positions, *lists, integers(0, 2, 5), stops, True)

    cached = [torch.full((5,), start, dtype=torch.int32) for start in (-1, -1, 0)]
    markers = [torch.tensor(m, dtype=torch.int32) for m in ([0, 1], [2, 2, 2], [1, 2, 0])]
    budget = integers(-1, 4, 5)
    for length in (total_len, total_len + 1, total_len + 4):
        state = (history, length, zeros, zeros)
        thinking.apply_thinking_budget(logits(), rows, rows, budget, *state, *cached, *markers)

    sampled = integers(5, 9, 4).long()
    trace.apply_trace_tokens(sampled, holes, history, integers(0, 12, 5), total_len, prompt_len)

    heat, seeds = torch.tensor([0, 0.5, 1, 2, 9]), torch.randint(-(2**62), 2**62, (5,))
    gumbel.gumbel_sample(logits(), holes, heat, seeds, positions, True, False)

    metrics.get_num_nans(logits().where(torch.rand(4, 70) < 0.9, torch.nan))

    state = (integers(0, 9, 5), integers(0, 9, 5, 1).long(), counts[1], sampled[:, None])
    starts = torch.tensor([0, 1, 4, 5, 9], dtype=torch.int32)
    input_batch.post_update(holes, *state, integers(0, 2, 4), zeros, starts, history, total_len)

    input_batch.post_update_num_computed_tokens(rows, integers(0, 9, 5), starts)

    planned, axes = integers(0, 99, 15, 24), torch.zeros(3, 13, dtype=torch.int64)
    lookup = (planned, 3 * 24, 24, integers(-5, 5, 5), rows, starts, prompt_len)
    rope._prepare_rope_positions_kernel[4,](
        axes, 13, *lookup, integers(0, 12, 12).long(), BLOCK_SIZE=4, NUM_DIMS=3
    )

    masked, bitmask = logits(), integers(-(2**31), 2**31 - 1, 2, 3)
    structured_outputs._apply_grammar_bitmask_kernel[2, 1](
        masked, 70, torch.randperm(4)[:2].int(), torch.arange(5), bitmask, 3, 70, MASK_STRIDE=1
    )


def second_runner():
    from vllm.v1.worker.gpu.metrics import logits as metrics

    pairs.extend(Both(patch) for patch in PATCHES if patch.id.startswith("runner.twin-"))
    effective.update({pair.name: 0 for pair in pairs})
    # The interpreter has no libdevice, from which one kernel takes this.
    metrics.libdevice = types.SimpleNamespace(isnan=lambda x: x != x)
    Twin.__getitem__ = run_both  # so a launch counts only if it reaches what the patch installed
    drive_an_engine()
    for _ in range(12):
        drive_rare_cases()


def first_runner():
    from vllm.v1.worker.block_table import BlockTable

    for requests in range(1, 6):
        tables = [BlockTable(16, 8, 6, 64, False, torch.device("cpu"), 16, 1) for _ in range(2)]
        blocks, lengths = integers(1, 50, 8, 6), integers(1, 9, requests)
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        positions = integers(0, 96, int(starts[-1])).long()
        for table in tables:
            table.block_table.gpu.copy_(blocks)
        tables[0].compute_slot_mapping(requests, starts, positions)
        block_tables.compute_slot_mapping(tables[1], requests, starts, positions)
        torch.testing.assert_close(tables[1].slot_mapping.gpu, tables[0].slot_mapping.gpu)
        effective["compute_slot_mapping"] += bool((tables[0].slot_mapping.gpu > 0).any())


if __name__ == "__main__":
    torch.manual_seed(0)
    {"first": first_runner, "second": second_runner}[sys.argv[1]]()
    print("RESULT", json.dumps(effective))
