"""Drives an engine through what breaks a cache, and judges it by transformers' log probabilities.

Tokens alone are too blunt: a wrong recurrent state has kept every one of them right.
"""

import time
from dataclasses import dataclass

import torch
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager

from support import engines, models

TOP = 5
OPTIONS = dict(max_num_seqs=8, max_num_batched_tokens=160, max_model_len=512)


@dataclass
class Answer:
    prompt: list
    tokens: list
    logprobs: list
    """For each step, those of the likeliest tokens, by token."""

    cached: int


def params(steps):
    return SamplingParams(
        temperature=0, max_tokens=steps, logprobs=TOP, ignore_eos=True, detokenize=False
    )


def answers(requests):
    return [
        Answer(
            list(request.prompt_token_ids),
            list(request.outputs[0].token_ids),
            [{t: x.logprob for t, x in step.items()} for step in request.outputs[0].logprobs],
            request.num_cached_tokens,
        )
        for request in requests
    ]


def run(llm, steps=8):
    """Prefills in chunks beside decodes, then the same prompts again, and longer ones."""
    prompts = models.random_prompts(1, 2, 15, 70, 130, 300)
    first = answers(engines.generate(llm, prompts, params(steps)))
    again = [*prompts[-2:], prompts[-1] + first[-1].tokens + prompts[3]]
    return first + answers(engines.generate(llm, again, params(steps)))


def preempted(llm, steps=12):
    prompts = [dict(prompt_token_ids=each) for each in models.random_prompts(9, 60, 280, seed=1)]
    return answers(with_preemption(llm, prompts, params(steps)))


def with_preemption(llm, prompts, sampling_params, **options):
    """``llm.generate``, in which the cache seems full to each request once, after a few tokens."""
    marked = sampling_params.clone()
    marked.extra_args = dict(preempt=True)
    before = engines.metric(llm, "vllm:num_preemptions")
    requests = llm.generate(prompts, marked, **options)
    assert engines.metric(llm, "vllm:num_preemptions") > before
    return requests


def leave_running(engine, prompt, steps):
    """The request is slow until it is preempted, so that it does not end before a test is ready."""
    marked = params(steps)
    marked.extra_args = dict(dawdle=True)
    engine.add_request("running", dict(prompt_token_ids=prompt), marked)
    while not engine.step():  # what is left of earlier steps has no output
        pass


def _allocate(self, request, *args, allocate=KVCacheManager.allocate_slots, **kwargs):
    marks = getattr(request.sampling_params, "extra_args", None) or ()
    if "dawdle" in marks and not request.num_preemptions:
        time.sleep(0.2)
    if "preempt" in marks and request.num_output_tokens >= 2 and not request.num_preemptions:
        return None
    return allocate(self, request, *args, **kwargs)


KVCacheManager.allocate_slots = _allocate  # for the engines that are forked from here


def errors(found, logits_of):
    """``logits_of(tokens)`` gives the oracle's logits at each position."""
    gaps = []
    for answer in found:
        rows = logits_of(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
        for row, step in zip(rows.float().log_softmax(dim=1), answer.logprobs, strict=True):
            gaps.append((row[list(step)] - torch.tensor(list(step.values()))).abs())
    return torch.cat(gaps)


def own_error(found, exact, rough):
    """The largest of transformers in half precision, on the same tokens."""
    gaps = []
    for answer in found:
        tokens, start = answer.prompt + answer.tokens[:-1], len(answer.prompt) - 1
        one, other = (each(tokens)[start:].float().log_softmax(dim=1) for each in (exact, rough))
        pairs = zip(one - other, answer.logprobs, strict=True)
        gaps += [row[list(step)].abs().max() for row, step in pairs]
    return max(gaps)


def assert_follows_roughly(found, model, dtype):
    """In half precision: within twice transformers' own error."""
    exact, rough = (models.Reference(model, getattr(torch, t)).logits for t in ("float32", dtype))
    assert_follows(found, exact, 2 * own_error(found, exact, rough))


def assert_follows(found, logits_of, tolerance=1e-3):
    assert len({token for answer in found for token in answer.tokens}) > 4
    worst = errors(found, logits_of).max()
    assert worst <= tolerance, f"a log probability is off by {worst:.2g}"
