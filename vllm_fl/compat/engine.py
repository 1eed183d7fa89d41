"""The parts of vLLM's configuration and engine core that differ between releases."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING

from vllm_fl.support import releases

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCore


def is_unset(mode: object) -> bool:
    """Whether a mode of ``CompilationConfig`` is unset: ``None``, or from vLLM 0.36 a sentinel."""
    return not isinstance(mode, Enum | int)


_KEY = "fl_local_engines"


def remember(vllm_config: VllmConfig) -> bool:
    """Store the number of local data-parallel engines in the configuration.

    Returns true only for the call that stores it, in the front end. From 0.14, vLLM sets the DP
    size to 1 inside a dense model's engine, so we keep the real one.
    """
    parallel = vllm_config.parallel_config
    if parallel.data_parallel_size == 1 or _KEY in vllm_config.additional_config:
        return False
    vllm_config.additional_config[_KEY] = parallel.data_parallel_size_local
    return True


def on_this_machine(vllm_config: VllmConfig) -> int:
    """Return the number of data-parallel engines on this machine."""
    return max(1, int(vllm_config.additional_config.get(_KEY, 1)))


def index(vllm_config: VllmConfig) -> int | None:
    """Return this engine's data-parallel rank, or ``None`` without data parallelism."""
    parallel = vllm_config.parallel_config
    if _KEY not in vllm_config.additional_config:
        return None
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def keep_stages_empty(core: EngineCore) -> None:
    """Allow only one batch in a Model Runner V1 pipeline, so that the prefix cache can be reset.

    A batch still in the pipeline at a reset would give its requests' next token twice.
    """
    if releases.is_v1_pipeline(core.vllm_config):
        core.batch_queue_size = 1


def drop_caches(core: EngineCore) -> None:
    """Reset the prefix cache and the encoder cache. Running requests are recomputed."""
    core.reset_prefix_cache(reset_running_requests=True)
    if releases.is_in(">=0.16"):
        core.reset_encoder_cache()
    else:
        images = core.scheduler.encoder_cache_manager
        type(images).__init__(images, images.cache_size)
