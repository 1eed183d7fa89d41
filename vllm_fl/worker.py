"""The worker for every device: vLLM's GPU worker and model runner, on the platform's device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from vllm_fl import _patching, _selection
from vllm_fl._log import announced_if_slow, info_once
from vllm_fl.compat import worker as compat
from vllm_fl.device import Device
from vllm_fl.distributed import placement
from vllm_fl.layers.mamba.batching import forget_drafts
from vllm_fl.layers.quantization import modelslim
from vllm_fl.models import loading
from vllm_fl.runner import startup_checks, warmup
from vllm_fl.runner.operators import WorkerOperators
from vllm_fl.sleep.worker import WEIGHTS_ASLEEP, Sleeper
from vllm_fl.support import error_reporting, required_patches
from vllm_fl.triton_fallbacks import interpreter
from vllm_fl.weight_transfer.engine.worker import WeightTransferMixin
from vllm_fl.weight_transfer.errors import WeightTransferError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput

_Result = TypeVar("_Result")


def _startup_step(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a start-up method, so that a failure reaches the front end with a clear cause."""

    @wraps(method)
    def run(*args: Any, **kwargs: Any) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            refusal = startup_checks.explain(error, not _selection.current().keeps_vllm_kernels)
            error_reporting.leave_for_front_end(refusal or error)
            if refusal:
                raise refusal from error
            raise

    return run


def _runs_model(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a method that loads or runs the model, to enter ``Device.running_model``."""

    @wraps(method)
    def run(self: FLWorker, /, *args: Any, **kwargs: Any) -> _Result:
        with self.fl_device.running_model():
            return method(self, *args, **kwargs)

    return run


class FLWorker(WeightTransferMixin, Worker):
    """vLLM's GPU worker, with our patches, kernels, sleep mode and weight transfer."""

    @_startup_step
    def __init__(
        self, vllm_config: VllmConfig, local_rank: int, rank: int, *args: Any, **kwargs: Any
    ):
        _patching.apply("worker", role=f"worker {rank}")
        self.fl_device: Device = current_platform.fl_device
        required_patches.require_in_worker(vllm_config, interpreter.why_unavailable)
        # With vLLM's kernels, vLLM's own allocator does the sleeping, and this Sleeper stays idle.
        self.fl_sleeper = Sleeper(self)
        super().__init__(vllm_config, local_rank, rank, *args, **kwargs)

    @_startup_step
    def init_device(self) -> None:
        if not _selection.current().keeps_vllm_kernels:  # vLLM's platform places its own workers
            compat.keep_guards_in_python()
            index = placement.claim(self.local_rank, self.parallel_config)
            self.device = self.fl_device.activate(index, self.vllm_config)
        if _selection.current().cuda_compatible:
            super().init_device()
        else:
            self._init_other_device()
        placement.check_groups(self.device)
        self.fl_operators = WorkerOperators(
            self.fl_device, self.device, self.vllm_config, self.rank
        )

    def _init_other_device(self) -> None:
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.fl_device.collectives,
        )
        compat.set_random_seed(self.model_config.seed)
        if self.fl_device.memory_is_profiled:
            self.init_snapshot = compat.memory_snapshot(self.device)
            self.requested_memory = compat.requested_memory(self.init_snapshot, self.cache_config)
        compat.build_model_runner(self)

    @_startup_step
    @_runs_model
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with announced_if_slow("loading the model and testing its kernels, whose results are kept"):
            super().load_model(*args, **kwargs)
        model = self.model_runner.get_model()
        loading.check_all_used(model, self.model_config)
        for each in (model, *compat.draft_models(self.model_runner)):
            required_patches.require_for_layers(each, self.model_config)
            with announced_if_slow("testing the matmul kernels, which only the first start does"):
                self.fl_operators.choose_gemm_kernels(each)
        if not _selection.current().cuda_compatible:
            startup_checks.check_backends(self.vllm_config)
        self.fl_device.after_loading(model, self.vllm_config)
        self.fl_operators.after_loading()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.fl_sleeper.require_weights()
        model = self.model_runner.get_model()
        kwargs.update(
            zip(("weights_iterator", "weights_path", "is_checkpoint_format"), args, strict=False)
        )
        if (weights := kwargs.get("weights_iterator")) is None:
            path = kwargs.get("weights_path") or self.model_config.model
            if lacking := loading.lacks_for_reload(model, path):  # vLLM would only warn
                raise WeightTransferError(f"{path} lacks {lacking}; no weight has changed")
        elif self.lora_config:  # a trainer may have named them as LoRA does
            kwargs["weights_iterator"] = ((k.replace(".base_layer.", "."), x) for k, x in weights)
        with self.fl_device.writing_weights(model), loading.without_lora_layers(model):
            super().reload_weights(**kwargs)

    def fl_weight_transfer_step(self, name: str, *args: Any) -> tuple[str | None, Any]:
        if name == "check" and self.fl_sleeper.state.weights_sleep:
            return WEIGHTS_ASLEEP, None
        return super().fl_weight_transfer_step(name, *args)

    def _sleeper(self) -> Any:
        return super() if _selection.current().keeps_vllm_kernels else self.fl_sleeper

    def sleep(self, level: int = 1) -> None:
        self._sleeper().sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._sleeper().wake_up(tags)

    def discard(self, tags: tuple[str, ...]) -> None:
        self._sleeper().discard(tags)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if scheduler_output.total_num_scheduled_tokens:  # for a caller that bypasses the core
            self.fl_sleeper.require_ready()
        if copies := getattr(scheduler_output, "kv_cache_block_copies", None):
            forget_drafts(target for _, target in copies)
        with self.fl_device.running_model():
            return super().execute_model(scheduler_output)

    @_runs_model
    def sample_tokens(self, grammar_output: Any) -> Any:
        return super().sample_tokens(grammar_output)

    @_runs_model
    def execute_dummy_batch(self) -> Any:
        return None if self.fl_sleeper.state.sleeps else super().execute_dummy_batch()

    @_startup_step
    @_runs_model
    def compile_or_warm_up_model(self) -> Any:
        if not self.fl_device.memory_is_profiled:
            warmup.run(self.model_runner)
        if not _selection.current().cuda_compatible:
            with announced_if_slow("serving two warm-up requests"):
                warmup.serve_requests(self)
        # vLLM warms up with its largest batch to reserve memory. Without profiling, two suffice.
        batch = nullcontext() if self.fl_device.memory_is_profiled else warmup.two_requests(self)
        with batch, announced_if_slow("warming the model up, and compiling it if that is on"):
            timings = super().compile_or_warm_up_model()
        # Only now has the model run, so that every lazy patch and operator has had its turn.
        if not self.compilation_config.mode:
            modelslim.check_biases_were_added(self.model_runner.get_model())
        self.fl_operators.report()
        if self.rank == 0:
            _patching.log_summary(self.fl_device.type)
        return timings

    @_startup_step
    @_runs_model
    def determine_available_memory(self) -> int:
        if self.fl_device.memory_is_profiled:
            free = int(super().determine_available_memory())
            if self.cache_config.kv_cache_memory_bytes:
                return free
            return int((free - compat.uncounted_graph_memory(self)) * self.fl_device.cache_share())
        size = self.cache_config.kv_cache_memory_bytes
        size = size or self.fl_device.kv_cache_bytes(self.vllm_config)
        if self.rank == 0:
            info_once(f"KV cache: {size / 2**30:.2f} GiB; --kv-cache-memory-bytes changes that")
        return int(size)

    def _validate_triton(self) -> None:
        if _selection.current().cuda_compatible:  # elsewhere its kernels have torch fallbacks
            super()._validate_triton()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        if not _selection.current().keeps_vllm_kernels:  # the pool needs vLLM's compiled allocator
            return nullcontext()
        pool: AbstractContextManager[Any] = super()._maybe_get_memory_pool_context(tag)
        return pool
