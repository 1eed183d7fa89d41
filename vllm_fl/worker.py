"""The one worker: vLLM's GPU worker and runner, on whichever device the platform describes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from vllm_fl import _patching
from vllm_fl._log import info_once
from vllm_fl.compat import worker as compat
from vllm_fl.devices.base import Device


class FLWorker(Worker):
    def __init__(self, vllm_config: Any, local_rank: int, rank: int, *args: Any, **kwargs: Any):
        _patching.apply("worker", role=f"worker {rank}")
        self.fl_device: Device = current_platform.fl_device
        super().__init__(vllm_config, local_rank, rank, *args, **kwargs)

    def init_device(self) -> None:
        self.device = self.fl_device.activate(self.local_rank, self.vllm_config)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.fl_device.collectives,
        )
        compat.set_random_seed(self.model_config.seed)
        compat.build_model_runner(self)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # Again, because vLLM cuts a loaded worker down to one thread.
        self.fl_device.activate(self.local_rank, self.vllm_config)
        if self.rank == 0:
            _patching.log_summary(self.fl_device.type)

    def determine_available_memory(self) -> int:
        size = self.fl_device.kv_cache_bytes(self.vllm_config)
        if size is None:
            return int(super().determine_available_memory())
        size = self.cache_config.kv_cache_memory_bytes or size
        if self.rank == 0:
            info_once(f"KV cache: {size / 2**30:.2f} GiB; --kv-cache-memory-bytes changes that")
        return int(size)

    def _validate_triton(self) -> None:
        """The runner's Triton kernels have torch twins."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        return nullcontext()
