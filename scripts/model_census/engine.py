"""Runs the workload in a vLLM engine inside this process."""

from __future__ import annotations

import gc
import importlib
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

import vllm_fl
from model_census import workload
from model_census.workload import Answer

_COMMON_MODULES = (
    "vllm_fl.worker",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.transformers",
)


def preload() -> None:
    """Import what most engines need, so that each fork starts with it."""
    vllm_fl.apply_global_patches()
    for module in _COMMON_MODULES:
        importlib.import_module(module)
    gc.freeze()  # vLLM collects a dozen times as it starts


def answers(folder: Path, options: dict[str, Any]) -> list[Answer]:
    # vLLM would start another interpreter to inspect a class that is not imported yet.
    registry._LazyRegisteredModel.inspect_model_cls = _inspect_here
    sizes = dict(
        max_model_len=256,
        max_num_seqs=len(workload.PROMPTS),
        max_num_batched_tokens=workload.BATCH_TOKENS,
    )
    llm = LLM(str(folder), dtype="float32", skip_tokenizer_init=True, **(sizes | options))
    params = SamplingParams(
        temperature=0,
        max_tokens=workload.STEPS,
        logprobs=workload.TOP,
        ignore_eos=True,
        detokenize=False,
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in workload.PROMPTS]
    return [
        _answer(request)
        for _ in range(workload.ROUNDS)
        for request in llm.generate(prompts, params, use_tqdm=False)
    ]


def _inspect_here(entry: Any) -> Any:
    return registry._ModelInfo.from_model_cls(entry.load_model_cls())


def _answer(request: Any) -> Answer:
    (output,) = request.outputs
    likeliest = [{token: p.logprob for token, p in step.items()} for step in output.logprobs]
    return Answer(list(output.token_ids), likeliest, request.num_cached_tokens or 0)
