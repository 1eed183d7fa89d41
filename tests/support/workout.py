"""Drives an engine through what breaks a cache, and judges it by transformers' log probabilities.

Tokens alone are too blunt: a wrong recurrent state has kept every one of them right.
"""

from dataclasses import dataclass

import torch
from vllm import SamplingParams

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


def crowd(llm, steps=100):
    """For a cache that holds little more than one context."""
    return answers(engines.generate(llm, models.random_prompts(*[60] * 8, seed=1), params(steps)))


def errors(found, logits_of):
    """``logits_of(tokens)`` gives the oracle's logits at each position."""
    gaps = []
    for answer in found:
        rows = logits_of(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
        for row, step in zip(rows.float().log_softmax(dim=1), answer.logprobs, strict=True):
            gaps.append((row[list(step)] - torch.tensor(list(step.values()))).abs())
    return torch.cat(gaps)


def assert_follows(found, logits_of, tolerance=1e-3):
    assert len({token for answer in found for token in answer.tokens}) > 4
    assert errors(found, logits_of).max() <= tolerance
