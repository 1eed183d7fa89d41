"""Measures how far vLLM's log probabilities are from transformers'."""

from __future__ import annotations

import math
from typing import Any

import torch

from model_census.workload import PROMPTS, ROUNDS, STEPS, TOP, Answer

TOLERANCE = 1e-3


@torch.no_grad()
def log_probabilities(model: Any, tokens: list[int], prompt_length: int) -> torch.Tensor:
    """A row for the token after the prompt and each later one, from one pass with no cache."""
    inputs = dict(input_ids=torch.tensor([tokens]))
    if getattr(model.config, "prefix_lm", False):  # its prompt attends both ways
        inputs["token_type_ids"] = (torch.arange(len(tokens)) < prompt_length).long()[None]
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits[0, prompt_length - 1 :].log_softmax(-1)


def largest_error(model: Any, answers: list[Answer]) -> float:
    """Infinite if anything is missing or not a number."""
    if len(answers) != ROUNDS * len(PROMPTS):
        return math.inf
    errors = []
    for prompt, answer in zip(PROMPTS * ROUNDS, answers, strict=True):
        if not len(answer.tokens) == len(answer.likeliest) == STEPS:
            return math.inf
        rows = log_probabilities(model, prompt + answer.tokens[:-1], len(prompt))
        steps = zip(rows, answer.tokens, answer.likeliest, strict=True)
        errors.append(max(_error(*step) for step in steps))
        print(f"prompt of {len(prompt)}, {answer.cached} cached: off by {errors[-1]:.1e}")
    return max(errors)


def _error(expected: torch.Tensor, chosen: int, likeliest: dict[int, float]) -> float:
    if len(likeliest) < TOP or chosen not in likeliest:
        return math.inf
    got = torch.tensor(list(likeliest.values()))
    differences = [
        got - expected[list(likeliest)],
        got.topk(TOP).values - expected.topk(TOP).values,  # no likelier token was left out
        likeliest[chosen] - expected.max()[None],
    ]
    return torch.cat(differences).abs().nan_to_num(math.inf, math.inf).max().item()
