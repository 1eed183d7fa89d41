"""Probes for rejection sampling, and for the functions of Model Runner V1 that launch kernels."""

from __future__ import annotations

import collections
import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from vllm.platforms import current_platform

from vllm_fl import _patching
from vllm_fl.probes import checkpoints, engines, spec_decode
from vllm_fl.probes.compare import (
    ROUNDS,
    assert_nothing_interpreted,
    compare_function,
    fallback_probe,
    integers,
    repeated,
    unpatched,
)
from vllm_fl.triton_fallbacks import registry

_V1_SAMPLER = "vllm.v1.sample.rejection_sampler"
_CHANCES = [[0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.7, 0], [0, 0.6, 0, 0.4]]
_GUESSES = [0, 2]

_Verdict = Callable[[Tensor, list[list[int]], Tensor], list[list[int]]]
"""A rejection sampler: maps logits, drafts and temperatures to each request's accepted tokens."""


def rejection_sampling_v2() -> None:
    """Probe: rejection sampling matches Model Runner V2's."""
    target = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:rejection_sample"
    _compare_verdicts(_v2_verdict, target)


def rejection_sampling_v1() -> None:
    """Probe: rejection sampling matches Model Runner V1's."""
    _compare_verdicts(_v1_verdict, f"{_V1_SAMPLER}:rejection_sample")


def _compare_verdicts(call: Callable[..., list[list[int]]], target: str) -> None:
    """Compare with vLLM's sampler: greedy tokens exactly, and sampled ones in distribution."""
    torch.manual_seed(0)
    _patching.apply("worker")
    ours: _Verdict = partial(call, pkgutil.resolve_name(target))
    cases = [
        (
            torch.randn(sum(counts) + 5, 2),
            [integers(0, 2, n).tolist() for n in counts],
            torch.zeros(5),
        )
        for counts in [(0,) * 5, *[(3, 0, 1, 2, 3)] * 6]
    ]
    found = [ours(*case) for case in cases]
    assert_nothing_interpreted()
    theirs: _Verdict = partial(call, unpatched(target))
    assert found == [theirs(*case) for case in cases], "other greedy drafts are kept"
    assert any(len(tokens) > 2 for batch in found for tokens in batch)

    count = 160
    case = (torch.tensor(_CHANCES).log().repeat(count, 1), [_GUESSES] * count, torch.ones(count))
    chances = {(1,): 0.3, (2,): 0.2, (0, 0): 0.05, (0, 1): 0.1, (0, 2, 1): 0.21, (0, 2, 3): 0.14}
    for verify in (theirs, ours):
        seen = collections.Counter(map(tuple, verify(*case)))
        assert seen.keys() == chances.keys(), seen
        statistic = sum((seen[key] - p * count) ** 2 / (p * count) for key, p in chances.items())
        assert statistic < 20.5, seen  # Pearson's, at one in a thousand


def _v2_verdict(
    verify: Callable[..., Any], logits: Tensor, guesses: list[list[int]], temperatures: Tensor
) -> list[list[int]]:
    counts = torch.tensor([len(each) + 1 for each in guesses])
    bounds, requests = F.pad(counts.cumsum(0), (1, 0)).int(), torch.arange(len(counts))
    rows = requests.repeat_interleave(counts)
    local = (torch.arange(len(rows)) - bounds[rows]).int()
    fed = torch.tensor([token for each in guesses for token in (1, *each)]).int()
    arguments = (fed, bounds, local.long() + 7, requests, rows, local, temperatures, requests * 77)
    sampled, kept = verify(logits, None, *arguments, 3)
    return [row[:count].tolist() for row, count in zip(sampled, kept, strict=True)]


def _v1_verdict(
    verify: Callable[..., Any], logits: Tensor, guesses: list[list[int]], temperatures: Tensor
) -> list[list[int]]:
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
    takes_logits = "target_logits" in inspect.signature(verify).parameters
    scores = (logits if takes_logits else chances)[~is_last]
    sampled = verify(fed, counts, max(counts), ends, None, scores, bonus[is_last].int(), sampling)
    return [row[row >= 0].tolist() for row in sampled]


def expand() -> None:
    """Probe: ``expand_batch_to_tokens`` matches vLLM's."""
    torch.manual_seed(0)
    for ends in (integers(0, 4, 4).cumsum(0).int() for _ in range(ROUNDS)):
        target = f"{_V1_SAMPLER}:expand_batch_to_tokens"
        compare_function(target, integers(0, 3, 4).float(), ends, int(ends[-1]), 0, 1)


def bad_words_with_drafts() -> None:
    """Probe: a request's bad words are banned in its own row, also after a request without any."""
    logits, past, words = torch.zeros(3, 5), [[1], [1, 2], [3]], [[3, 4], [0]]
    ban = pkgutil.resolve_name(f"{_V1_SAMPLER}:apply_bad_words_with_drafts")
    ban(logits, {1: words}, past, [2, 1])
    theirs = transformers.NoBadWordsLogitsProcessor(words)(
        torch.tensor([[1, 3]]), torch.zeros(1, 5)
    )
    torch.testing.assert_close(logits, F.pad(theirs, (0, 0, 2, 0)))


def _next_tokens() -> None:
    outputs = (integers(0, 9, 4) for _ in range(3))
    state = (integers(-1, 4, 4, 3), torch.rand(4) < 0.3, *outputs)
    registry.in_place_of_kernel("next_tokens")[4,](*state, 3, 3, 4, 3, 4)


def _last_kept(name: str, outputs: int) -> None:
    ends, starts = integers(0, 4, 4).cumsum(0).int(), integers(1, 5, 5).cumsum(0).int()
    state = (ends, integers(0, 4, 4), starts, *(integers(0, 9, 4) for _ in range(outputs)))
    registry.in_place_of_kernel(name)[4,](*state, 4)


fallbacks = SimpleNamespace(
    next_tokens=fallback_probe("next_tokens", repeated(_next_tokens)),
    **{
        name: fallback_probe(name, repeated(partial(_last_kept, name, outputs)))
        for name, outputs in (("last_kept", 1), ("last_kept_and_rejected", 2))
    },
)
"""The probe of each fallback of Model Runner V1, under its name in ``Fallbacks``."""


def advance() -> None:
    """Probe: EAGLE's step update matches vLLM's."""
    torch.manual_seed(0)
    module = pkgutil.resolve_name(
        "vllm.v1.spec_decode.eagle:EagleProposer._get_positions"
    ).__module__
    for _ in range(ROUNDS):
        state = (integers(6, 12, 4).long(), integers(1, 50, 4, 3), integers(9, 13, 4), 4, 12)
        target = f"{module}:eagle_step_update_slot_mapping_and_metadata"
        compare_function(target, *state, integers(0, 9, 4), integers(0, 9, 7).long(), 6)


def draft_head() -> None:
    """Probe: a good EAGLE head has many drafts accepted, and the answers are transformers'."""
    with engines.scratch() as folder:
        model = spec_decode.target("llama", folder)
        reference, head = checkpoints.Reference(model), spec_decode.eagle(model, folder / "head")
        llm = engines.start(model, speculative_config=head, disable_log_stats=False)
        prompts = checkpoints.random_prompts(15, 70, 170, vocab=len(spec_decode.PIECES))
        found = engines.answers(engines.generate(llm, prompts, engines.params(20)))
        engines.assert_follows(found, reference.logits)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    drafted, kept = (counts[f"vllm:spec_decode_num_{n}_tokens"] for n in ("draft", "accepted"))
    assert kept > drafted / 4, f"only {kept} of {drafted} drafts were kept"
    assert_nothing_interpreted()


def slot_mapping() -> None:
    """Probe: Model Runner V1's slot mapping matches vLLM's."""
    with engines.scratch() as folder:
        llm = engines.start(checkpoints.tiny("llama", folder))
        engines.run(llm, steps=2)
        assert_nothing_interpreted()
        (table,) = llm.collective_rpc(lambda worker: worker.model_runner.input_batch.block_table[0])
    theirs = unpatched("vllm.v1.worker.block_table:BlockTable.compute_slot_mapping")
    blocks, slots = table.block_table.gpu, table.slot_mapping.gpu
    for requests in range(1, 6):
        blocks.copy_(integers(1, 50, *blocks.shape))
        starts = F.pad(integers(1, 9, requests).cumsum(0), (1, 0)).int().to(slots.device)
        positions = integers(0, 96, int(starts[-1])).long().to(slots.device)
        found = []
        for compute in (type(table).compute_slot_mapping, theirs):
            slots.fill_(7)
            compute(table, requests, starts, positions)
            found.append(slots.clone())
        torch.testing.assert_close(*found)


def named_logprobs() -> None:
    """Probe: ``compute_token_logprobs`` matches vLLM's."""
    torch.manual_seed(0)
    target = "vllm.v1.sample.sampler:compute_token_logprobs"
    compare_function(target, torch.randn(4, 1100), integers(0, 1100, 4, 3))


def grammar_bitmask() -> None:
    """Probe: the grammar bitmask matches xgrammar's own function."""
    import xgrammar

    torch.manual_seed(0)
    logits, bitmask = torch.randn(5, 70), integers(-(2**31), 2**31 - 1, 4, 3)
    expected = logits[[4, 0, 1, 2]]
    xgrammar.apply_token_bitmask_inplace(expected, bitmask)
    arguments = (
        SimpleNamespace(scheduled_spec_decode_tokens={"a": [1, 2]}),
        SimpleNamespace(structured_output_request_ids=["c", "a"], grammar_bitmask=bitmask.numpy()),
        SimpleNamespace(req_ids=["a", "b", "c"], req_id_to_index=dict(a=0, b=1, c=2)),
    )
    apply = pkgutil.resolve_name("vllm.v1.worker.gpu_model_runner:apply_grammar_bitmask")
    with torch.compiler.set_stance("fail_on_recompile"):  # which xgrammar takes for other devices
        apply(*arguments, logits.to("meta"))
    apply(*arguments, found := logits.clone())
    torch.testing.assert_close((found[[4, 0, 1, 2]], found[3]), (expected, logits[3]))


def top_k_top_p() -> None:
    """Probe: top-k and top-p on the device match transformers'."""
    from vllm.v1.sample.ops import topk_topp_sampler

    torch.manual_seed(0)
    logits, ks, ps = torch.randn(4, 5000) * 3, [5, 5000, 5000, 40], [1.0, 0.5, 0.9, 0.7]
    given = (
        each.to(current_platform.device_type)
        for each in (logits.clone(), torch.tensor(ks).int(), torch.tensor(ps))
    )
    found = topk_topp_sampler.apply_top_k_top_p(*given).cpu()
    for row, mine, k, p in zip(logits, found, ks, ps, strict=True):
        kept = transformers.TopKLogitsWarper(k)(None, row[None])
        torch.testing.assert_close(mine, transformers.TopPLogitsWarper(p)(None, kept)[0])


def repetition_penalties() -> None:
    """Probe: the repetition penalty on the device matches transformers'."""
    from vllm import _custom_ops

    torch.manual_seed(0)
    logits, tokens = torch.randn(3, 50), integers(0, 50, 3, 8).long()
    masks = [torch.zeros(3, 50).scatter_(1, half, 1).bool() for half in tokens.chunk(2, dim=1)]
    found, *rest = (
        each.to(current_platform.device_type, copy=True)
        for each in (logits, *masks, torch.full((3,), 1.3))
    )
    _custom_ops.apply_repetition_penalties_cuda(found, *rest)
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(tokens, logits)
    torch.testing.assert_close(found.cpu(), expected)
