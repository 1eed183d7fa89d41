"""Checks of an engine's log probabilities, under preemption and in half precision."""

import torch

from support import engines, models
from vllm_fl.probes.engines import (
    OPTIONS,
    TOP,
    Answer,
    answers,
    assert_follows,
    errors,
    own_error,
    params,
    run,
)

__all__ = ["OPTIONS", "TOP", "Answer", "errors", "run"]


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
    marked.extra_args = dict(slow=True)
    engine.add_request("running", dict(prompt_token_ids=prompt), marked)
    while not engine.step():  # what is left of earlier steps has no output
        pass


def assert_follows_roughly(found, model, dtype):
    """In half precision: within twice transformers' own error."""
    exact, rough = (models.Reference(model, getattr(torch, t)).logits for t in ("float32", dtype))
    assert_follows(found, exact, 2 * own_error(found, exact, rough))
