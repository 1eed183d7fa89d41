"""Small hooks for the places where vLLM's runner and configuration assume CUDA or Triton."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.platform_utils import is_pin_memory_available

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu_worker import Worker


def init_device_properties(self: Any) -> None:
    """Replaces the runner's ``_init_device_properties``: asks the platform, not CUDA."""
    self.num_sms = current_platform.num_compute_units(self.device.index or 0)


@cache  # as the original is
def uva_is_unavailable() -> bool:
    """Replaces ``is_uva_available``: the device cannot address pinned host memory."""
    return False


def next_power_of_2(n: int) -> int:
    """Triton's ``next_power_of_2``, which vLLM's placeholder for Triton lacks."""
    return 1 << (n - 1).bit_length() if n > 0 else 0


placeholder_next_power_of_2 = staticmethod(next_power_of_2)


def apply_platform_defaults(original: Callable[[Any], None], config: VllmConfig) -> None:
    """Hook for ``VllmConfig.__post_init__``: applies the platform's defaults, before vLLM 0.17."""
    current_platform.apply_config_platform_defaults(config)
    original(config)


def without_compile_warning(original: Callable[[Any], None], config: VllmConfig) -> None:
    """Hook for ``VllmConfig.__post_init__``: hides a warning blaming the user for eager mode."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Inductor compilation was disabled by user settings")

    logger = logging.getLogger("vllm.config.vllm")
    logger.addFilter(keep)
    try:
        original(config)
    finally:
        logger.removeFilter(keep)


def keep_users_backend(original: Callable[[Any], None], config: VllmConfig) -> None:
    """Hook that undoes the attention backend which vLLM forces for some models."""
    chosen = config.attention_config.backend
    original(config)
    config.attention_config.backend = chosen


def drop_backend_for_values(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Hook for ``Attention.__init__``: ignores a model's request for a DiffKV backend."""
    given = kwargs.get("attn_backend")
    if given is not None and "DiffKV" in given.__name__:
        kwargs["attn_backend"] = None
    original(*args, **kwargs)


def pin_if_possible(original: Callable[..., Any], data: Any, pin_memory: bool, **more: Any) -> Any:
    """Hook for a ``torch.tensor`` call: pins memory only where the platform can."""
    return original(data, pin_memory=pin_memory and is_pin_memory_available(), **more)


def keep_images_whole(
    original: Callable[..., Any],
    self: Any,
    request: Request,
    num_computed_tokens: int,
    num_new_tokens: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Scheduler hook: ends a prefill chunk before an image that has bidirectional attention."""
    if self.scheduler_config.disable_chunked_mm_input:
        end = num_computed_tokens + num_new_tokens
        for place in (feature.mm_position for feature in request.mm_features or ()):
            if place.offset < end < place.offset + place.length:
                num_new_tokens = max(0, place.offset - num_computed_tokens)
    return original(self, request, num_computed_tokens, num_new_tokens, *args, **kwargs)


def spare_generators(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Hook for ``sample_tokens``: a token to be discarded leaves its request's generator alone."""
    generators = self.input_batch.generators
    spared = {
        row: generators.pop(row) for row in [*generators] if self.discard_request_mask.np[row]
    }
    try:
        return original(self, *args, **kwargs)
    finally:
        generators.update(spared)


def leave_graph(self: Any, graph: Any) -> None:
    """Replaces a compiler pass with one that does nothing."""


def skip_warm_up(worker: Worker, **options: Any) -> None:
    """Replaces ``kernel_warmup`` with nothing."""


def weak_ref_tensor(tensor: Any) -> Any:
    """Replaces vLLM's compiled ``weak_ref_tensor``: a view that does not own its memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.numel() == 0:
        return tensor
    owner = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def skip_capture(original: Callable[..., int], self: Any, *args: Any, **kwargs: Any) -> int:
    """Hook for ``capture_model``: in an engine without graphs, returns that they take 0 bytes."""
    from vllm.config import CUDAGraphMode

    has_graphs = self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    return original(self, *args, **kwargs) if has_graphs else 0


@cache  # as vLLM's is
def has_flashinfer_comm() -> bool:
    """Replaces vLLM's function of this name: FlashInfer's collectives are for NVIDIA GPUs."""
    return False


def record_stream(original: Callable[[Tensor, Any], None], self: Tensor, stream: Any) -> None:
    """Hook for ``Tensor.record_stream``: does nothing for a CPU tensor, where torch would raise."""
    if not self.is_cpu:
        original(self, stream)
