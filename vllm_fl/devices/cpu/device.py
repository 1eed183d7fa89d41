"""The ``Device`` for the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from vllm_fl.device import Device
from vllm_fl.devices.cpu import host, torch_module

if TYPE_CHECKING:
    from vllm.config import CacheConfig, VllmConfig

THREADS_KEY = "fl_cpu_threads"
"""The key in ``additional_config`` for the number of threads per worker."""

_COMFORTABLE_TOKENS = 16_384
_COMFORTABLE_STATES = 32


class CPU(Device):
    """The CPU. Its workers share the cores, and it sizes the KV cache without profiling."""

    type = "cpu"
    dispatch_key = "CPU"
    collectives = "gloo"
    vendor_kernels = f"{__package__}.kernels"
    reference_kernels = f"{__package__}.reference"
    one_per_worker = False
    memory_is_profiled = False
    _threads = 0

    @property
    def module(self) -> Any:
        return torch_module

    def dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16]

    def name(self, index: int = 0) -> str:
        return host.processor()

    def activate(self, index: int, vllm_config: VllmConfig) -> torch.device:
        threads = vllm_config.additional_config.get(THREADS_KEY)
        self._threads = threads or max(1, host.cores() // _local_workers(vllm_config))
        torch.set_num_threads(self._threads)
        return torch.device("cpu")

    def run_trial(self, trial: Callable[[], Any]) -> Any:
        """Run the trial on as many threads as the model will have, even if vLLM has set fewer."""
        torch.set_num_threads(self._threads or torch.get_num_threads())
        return trial()

    def after_loading(self, model: torch.nn.Module, vllm_config: VllmConfig) -> None:
        self.activate(0, vllm_config)  # vLLM cuts a loaded worker down to one thread
        host.keep_freed_memory()
        from vllm_fl.devices.cpu import replay  # which imports vLLM

        replay.prepare(model, vllm_config)

    def has_graphs(self, model: torch.nn.Module, vllm_config: VllmConfig) -> bool:
        return bool(getattr(vars(model).get("fl_replayer"), "graphs", ()))

    def running_model(self) -> AbstractContextManager[None]:
        from vllm_fl.devices.cpu import half_weights  # which only a worker needs

        return half_weights.running_model()

    def release(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Drop the tensors' pages.

        The addresses stay valid, and a page returns when it is written.
        """
        for tensor in tensors:
            storage = tensor.untyped_storage()
            host.drop_pages(storage.data_ptr(), storage.nbytes())
        host.trim()
        return lambda: None

    def kv_cache_bytes(self, vllm_config: VllmConfig) -> int:
        cache, model = vllm_config.cache_config, vllm_config.model_config
        layers = vllm_config.compilation_config.static_forward_context.values()
        token_bytes = sum(map(_token_width, layers)) * model.dtype.itemsize
        state_bytes = sum(_state_bytes(layer, cache) for layer in layers)
        if state_bytes and cache.enable_prefix_caching:
            # One state may be cached for each block, and a request holds two between blocks.
            token_bytes += -(-state_bytes // cache.mamba_block_size)
            state_bytes *= 2
        return default_kv_cache_bytes(
            token_bytes,
            # vLLM keeps one block empty, and a sliding window may straddle one more.
            context=model.max_model_len + 3 * cache.block_size,
            requests=vllm_config.scheduler_config.max_num_seqs,
            free=host.memory()[0] // _local_workers(vllm_config),
            utilization=cache.gpu_memory_utilization or 0.9,
            state_bytes=state_bytes,
        )


def default_kv_cache_bytes(
    token_bytes: int,
    context: int,
    requests: int,
    free: int,
    utilization: float,
    state_bytes: int = 0,
) -> int:
    """Return the KV cache size: the larger of two full contexts and 16,384 tokens, plus 32 states.

    The cache uses at most half of the free memory, unless one full context needs more.
    """
    tokens = min((requests + 1) * context, max(2 * context, _COMFORTABLE_TOKENS))
    wanted = tokens * token_bytes + (min(requests, _COMFORTABLE_STATES) + 1) * state_bytes
    share = max(free // 2, context * token_bytes + 2 * state_bytes)
    return min(wanted, share, int(free * utilization))


def _token_width(layer: Any) -> int:
    if hasattr(layer, "get_state_shape"):
        return 0
    if hasattr(layer, "kv_lora_rank"):  # MLA
        return int(layer.head_size)
    if not hasattr(layer, "num_kv_heads"):  # an indexer's keys, if anything
        return int(getattr(layer, "head_dim", 0))
    value_size = getattr(layer, "head_size_v", layer.head_size)
    return int(layer.num_kv_heads * (layer.head_size + value_size))


def _state_bytes(layer: Any, cache_config: CacheConfig) -> int:
    if not hasattr(layer, "get_state_shape"):
        return 0
    parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
    return int(max(size, cache_config.mamba_page_size_padded or 0))


def _local_workers(vllm_config: VllmConfig) -> int:
    parallel = vllm_config.parallel_config
    return int(parallel.local_world_size * max(1, parallel.data_parallel_size_local))


def resolve_auto_dtype(*args: Any, **kwargs: Any) -> torch.dtype:
    """Hook for ``_resolve_auto_dtype``: float32, so that every processor gives the same answers."""
    return torch.float32
