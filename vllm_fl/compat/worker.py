"""The parts of vLLM's worker and model runner that differ between releases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform, interface
from vllm.utils.mem_utils import MemorySnapshot

if TYPE_CHECKING:
    from vllm.config import CacheConfig, ModelConfig
    from vllm.v1.worker.gpu_worker import Worker

try:
    from vllm.utils.torch_utils import set_random_seed
except ImportError:
    from vllm.model_executor import set_random_seed


__all__ = ["set_random_seed"]


def assign_devices(physical_ids: list[int]) -> None:
    """Tell vLLM which physical devices this process has (vLLM 0.24 and later)."""
    if hasattr(interface, "set_assigned_physical_gpu_ids"):
        interface.set_assigned_physical_gpu_ids(physical_ids)


def devices_are_assigned() -> bool:
    """Whether ``--device-ids`` or Ray has assigned physical devices to this process."""
    if hasattr(interface, "get_assigned_physical_gpu_ids"):
        return interface.get_assigned_physical_gpu_ids() is not None
    return False


def memory_snapshot(device: Any) -> Any:
    """Return vLLM's ``MemorySnapshot`` of a device."""
    if "device" in MemorySnapshot.__dataclass_fields__:
        return MemorySnapshot(device=device)
    return MemorySnapshot()


def requested_memory(snapshot: MemorySnapshot, cache_config: CacheConfig) -> int:
    """Return the bytes that ``gpu_memory_utilization`` allows."""
    try:
        from vllm.v1.worker.utils import request_memory
    except ImportError:
        return int(snapshot.total_memory * cache_config.gpu_memory_utilization)
    return int(request_memory(snapshot, cache_config))


def uncounted_graph_memory(worker: Worker) -> int:
    """Return the bytes that graphs will take, where vLLM's worker has not set them aside.

    Some releases ask their runner for that estimate only on vLLM's own platforms.
    """
    estimate = getattr(worker.model_runner, "profile_cudagraph_memory", None)
    if estimate is None or worker.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return 0
    is_counted = (
        getattr(worker, "cudagraph_memory_estimate", 0) or not current_platform.is_out_of_tree()
    )
    if is_counted or not getattr(envs, "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", True):
        return 0
    worker.cudagraph_memory_estimate = int(estimate())
    return int(worker.cudagraph_memory_estimate)


def build_model_runner(worker: Worker) -> None:
    """Give the worker vLLM's own runner: Model Runner V1 on every release that has it."""
    if hasattr(worker, "_init_workspace_and_model_runner"):
        worker._init_workspace_and_model_runner()
    else:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(worker.device)
        worker.model_runner = GPUModelRunner(worker.vllm_config, worker.device)


def keep_guards_in_python() -> None:
    """Turn off Dynamo's C++ shape guards. torch 2.9.0 builds one for 20 s at the first logprobs."""
    torch._dynamo.config.enable_cpp_symbolic_shape_guards = False


def draft_models(runner: Any) -> list[torch.nn.Module]:
    """Return the runner's draft model, in a list that is empty if it has none."""
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    model = getattr(drafter, "model", None)
    return [model] if isinstance(model, torch.nn.Module) else []


def preserved_names(model_config: ModelConfig) -> list[str]:
    """Return the globs of the parameters that sleep level 2 keeps (vLLM 0.31 and later)."""
    return list(getattr(model_config, "sleep_preserve_parameter_names", ()))


def after_moving_cache(runner: Any) -> None:
    """Refresh the block addresses that vLLM's KV cache zeroer holds (vLLM 0.17 and later)."""
    if getattr(runner, "kv_block_zeroer", None) or getattr(runner, "_kv_block_zeroer", None):
        runner._init_kv_zero_meta()
