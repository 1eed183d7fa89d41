"""A small run of the model and its encoders, for a device on which vLLM makes no profiling run."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config.multimodal import ImageDummyOptions, VideoDummyOptions
from vllm.distributed import get_pp_group

_SMALL = dict(count=1, width=224, height=224)


@torch.inference_mode()
def run(runner: Any) -> None:
    if hasattr(runner, "model_state"):  # the first runner makes one as it warms up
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
        _encode(runner)
    finally:
        config.limit_per_prompt = limits


def _encode(runner: Any) -> None:
    if hasattr(runner, "_get_mm_dummy_batch"):
        for modality, items in runner.mm_budget.mm_limits.items():
            if items:
                runner.model.embed_multimodal(**runner._get_mm_dummy_batch(modality, 1))
        return
    from vllm.multimodal.encoder_budget import MultiModalBudget

    # Only from 0.34, which has no first runner.
    config, registry = runner.vllm_config, runner.mm_registry
    budget = MultiModalBudget(config, registry, enable_cache=False)  # patchkit: ignore[call]
    for modality in budget.mm_max_toks_per_item:
        items = budget.get_dummy_encoder_profile_inputs(modality, 1)  # patchkit: ignore[attribute]
        runner.model_state.encoder_runner.execute_mm_encoder(items)
