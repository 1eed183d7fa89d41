"""Runs an engine on a workload that stresses its caches, and checks its log probabilities.

The oracle is transformers. Tokens alone would miss faults: a wrong Mamba state can leave all of
them right.
"""

from __future__ import annotations

import gc
import importlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from vllm import LLM, ModelRegistry, RequestOutput, SamplingParams
from vllm.plugins import load_general_plugins

from vllm_fl import settings
from vllm_fl.probes.checkpoints import random_prompts

TOP = 5
OPTIONS: dict[str, Any] = dict(max_num_seqs=8, max_num_batched_tokens=160, max_model_len=512)
_running: list[LLM] = []
"""The started engines, kept until the process ends: a shutdown takes longer than most probes."""


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder for a probe's checkpoints. It also seeds torch."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="vllm-fl-probe-") as folder:
        yield Path(folder)


def start(model: str, **options: Any) -> LLM:
    """Start an engine in this process, which ``patchkit verify`` ends after the probe."""
    settings.keep_engine_private()
    preload(model)
    gc.freeze()  # vLLM collects a dozen times as it starts, for a second each
    defaults = dict(dtype="float32", skip_tokenizer_init=True, enable_prefix_caching=True)
    _running.append(LLM(model, **OPTIONS | defaults | options))
    return _running[-1]


def preload(model: str) -> None:
    """Import the model's class here, or vLLM starts another interpreter just to inspect it."""
    (architecture,) = AutoConfig.from_pretrained(model).architectures
    entry = ModelRegistry.models.get(architecture)
    load_general_plugins()
    importlib.import_module("vllm_fl.worker")
    if hasattr(entry, "module_name"):
        ModelRegistry.register_model(architecture, entry.load_model_cls())


def generate(
    llm: LLM, prompts: list[list[int]], params: SamplingParams | list[SamplingParams]
) -> list[RequestOutput]:
    """Run ``llm.generate`` on prompts of token ids."""
    return list(llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False))


@dataclass
class Answer:
    """What an engine generated for one prompt."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each step, the log probabilities of the likeliest tokens, by token id."""

    cached: int


def params(steps: int) -> SamplingParams:
    """Return greedy sampling parameters that ask for the top log probabilities."""
    return SamplingParams(
        temperature=0, max_tokens=steps, logprobs=TOP, ignore_eos=True, detokenize=False
    )


def answers(requests: list[RequestOutput]) -> list[Answer]:
    """Convert vLLM's outputs to ``Answer`` objects."""
    return [
        Answer(
            list(request.prompt_token_ids),
            list(request.outputs[0].token_ids),
            [{t: x.logprob for t, x in step.items()} for step in request.outputs[0].logprobs],
            request.num_cached_tokens,
        )
        for request in requests
    ]


def run(llm: LLM, steps: int = 8) -> list[Answer]:
    """Run chunked prefills beside decodes, then the same prompts again, and a longer one."""
    prompts = random_prompts(1, 2, 15, 70, 130, 300)
    first = answers(generate(llm, prompts, params(steps)))
    again = [*prompts[-2:], prompts[-1] + first[-1].tokens + prompts[3]]
    return first + answers(generate(llm, again, params(steps)))


def errors(found: list[Answer], logits_of: Callable[[list[int]], Tensor]) -> Tensor:
    """Return the error of each log probability. ``logits_of(tokens)`` gives the oracle's logits."""
    gaps = []
    for answer in found:
        rows = logits_of(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
        for row, step in zip(rows.float().log_softmax(dim=1), answer.logprobs, strict=True):
            gaps.append((row[list(step)] - torch.tensor(list(step.values()))).abs())
    return torch.cat(gaps)


def own_error(
    found: list[Answer], exact: Callable[[list[int]], Tensor], rough: Callable[[list[int]], Tensor]
) -> Tensor:
    """Return the largest error of an oracle in half precision, on the same tokens."""
    gaps = []
    for answer in found:
        tokens, start = answer.prompt + answer.tokens[:-1], len(answer.prompt) - 1
        one, other = (each(tokens)[start:].float().log_softmax(dim=1) for each in (exact, rough))
        pairs = zip(one - other, answer.logprobs, strict=True)
        gaps += [row[list(step)].abs().max() for row, step in pairs]
    return torch.stack(gaps).max()


def assert_follows(
    found: list[Answer], logits_of: Callable[[list[int]], Tensor], tolerance: float = 1e-3
) -> None:
    """Assert that all log probabilities are within ``tolerance`` of the oracle's."""
    assert len({token for answer in found for token in answer.tokens}) > 4
    worst = errors(found, logits_of).max()
    assert worst <= tolerance, f"a log probability is off by {worst:.2g}"
