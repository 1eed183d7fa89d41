"""Warm-up runs at start-up, so that a missing kernel stops the start and not a request."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from vllm.config.multimodal import ImageDummyOptions, VideoDummyOptions
from vllm.distributed import get_pp_group
from vllm.sampling_params import SamplingParams

from vllm_fl._log import announced_if_slow
from vllm_fl.support import releases

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_SMALL = dict(count=1, width=224, height=224)
_RARER_OPTIONS = dict(
    allowed_token_ids=[0, 1, 2, 3], logprob_token_ids=[0], thinking_token_budget=1
)
_options: ContextVar[dict[str, Any] | None] = ContextVar("options")
"""What to add to vLLM's warm-up requests; ``None`` for plain greedy ones."""


@torch.inference_mode()
def run(runner: Any) -> None:
    """Run the model and its encoders once, for a device on which vLLM makes no profiling run."""
    if hasattr(runner, "model_state"):  # V2 only: V1's warm-up has a dummy run of its own
        with announced_if_slow("running the model once, to find any kernel that it lacks"):
            runner._dummy_run(min(2, runner.max_num_tokens))
    config = runner.model_config.multimodal_config
    if not runner.supports_mm_inputs or config is None or config.skip_mm_profiling:
        return
    if not get_pp_group().is_first_rank:  # no other stage encodes
        return
    limits = config.limit_per_prompt
    small = dict(image=ImageDummyOptions(**_SMALL), video=VideoDummyOptions(**_SMALL, num_frames=2))
    config.limit_per_prompt = limits | {
        name: options for name, options in small.items() if config.get_limit_per_prompt(name)
    }
    try:
        with announced_if_slow("running the image encoder once; --skip-mm-profiling skips that"):
            _encode(runner)
    finally:
        config.limit_per_prompt = limits


def serve_requests(worker: Worker) -> None:
    """Run two requests through prefill and decode, with every sampling option and then greedily.

    That launches the kernels of Model Runner V2, among which a new release may have new ones.
    """
    if releases.has_v1_runner():
        return
    from vllm.v1.worker.gpu.warmup import warmup_kernels  # patchkit: ignore[import]

    try:
        for options in (_RARER_OPTIONS, None):
            _options.set(options)
            with two_requests(worker):
                warmup_kernels(  # patchkit: ignore[call] 0.17 differs, and has Model Runner V1.
                    worker.model_runner, worker.execute_model, worker.sample_tokens
                )
    finally:
        _options.set({})


@contextmanager
def two_requests(worker: Worker) -> Iterator[None]:
    """Limit vLLM's warm-up batches to two requests, for the length of a block."""
    scheduler = worker.scheduler_config
    most, scheduler.max_num_seqs = scheduler.max_num_seqs, min(scheduler.max_num_seqs, 2)
    try:
        yield
    finally:
        scheduler.max_num_seqs = most


def warm_up_params(original: Callable[[], SamplingParams]) -> SamplingParams:
    """Hook for ``SamplingParams.for_sampler_warmup``: adds the options of ``serve_requests``."""
    if (options := _options.get({})) is None:
        return SamplingParams(temperature=0)
    params = original()
    for name, value in options.items():
        setattr(params, name, value)
    return params


def _encode(runner: Any) -> None:
    if hasattr(runner, "_get_mm_dummy_batch"):
        for modality, items in runner.mm_budget.mm_limits.items():
            if items:
                runner.model.embed_multimodal(**runner._get_mm_dummy_batch(modality, 1))
        return
    # Only from 0.34, which has no Model Runner V1.
    from vllm.multimodal.encoder_budget import MultiModalBudget  # patchkit: ignore[import]

    config, registry = runner.vllm_config, runner.mm_registry
    budget = MultiModalBudget(config, registry, enable_cache=False)  # patchkit: ignore[call]
    for modality in budget.mm_max_toks_per_item:
        items = budget.get_dummy_encoder_profile_inputs(modality, 1)  # patchkit: ignore[attribute]
        runner.model_state.encoder_runner.execute_mm_encoder(items)
