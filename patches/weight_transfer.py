"""Our weight transfer in place of vLLM's ``nccl`` and ``ipc`` backends, which need CUDA.

None of these patches is ``required``, so that none can stop an engine that takes no updates.
"""

from patchkit import Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda

_VLLM = "vllm.distributed.weight_transfer"
_OURS = "vllm_fl.weight_transfer"
_ENGINES = {f"{backend}-engine": f"weight transfer by {backend}" for backend in ("nccl", "ipc")}


def _replace(name: str, target: str, ours: str, versions: str, why: str, *requires: str) -> Patch:
    return Patch(
        id=f"weights.{name}",
        target=f"{_VLLM}.{target}",
        change=Replace(Ref(f"{_OURS}.{ours}")),
        versions=versions,
        guard=off_cuda,
        requires=[f"weights.{other}" for other in requires],
        needed_for=_ENGINES.get(name, ()),
        why=why,
        remove_when="vLLM lets a platform supply its weight transfer.",
    )


def _in_front_end(name: str, method: str, why: str) -> Patch:
    return Patch(
        id=f"weights.{name}",
        target=f"vllm.v1.engine.async_llm:AsyncLLM.{method}",
        change=Wrap(Ref(f"{_OURS}.engine.front_end:{method}")),
        versions=">=0.16",
        guard=off_cuda,
        group="weights.front-end",
        needed_for="weight transfer",
        requires=["core.calls"],
        why=why,
        remove_when="vLLM's health check knows of weight updates that fail.",
    )


def _among_engines(name: str, target: str, hook: str, why: str) -> Patch:
    return Patch(
        id=f"weights.{name}",
        target=f"vllm.v1.engine.{target}",
        change=Wrap(Ref(f"{_OURS}.engine.{hook}")),
        versions=">=0.16",
        guard=off_cuda,
        requires=["core.calls"],
        needed_for="weight transfer with data parallelism",
        why=why,
        remove_when="vLLM takes data-parallel engines through a weight update together.",
    )


_TRAINER_CALL = "A trainer written for CUDA calls this by name, and must reach our engine."

PATCHES = [
    _replace(
        "nccl-engine",
        'factory:WeightTransferEngineFactory._registry["nccl"]',
        "registry:collective_engine",
        ">=0.16",
        "The backend nccl broadcasts over HCCL on Ascend, and over gloo on the CPU.",
    ),
    _replace(
        "ipc-engine",
        'factory:WeightTransferEngineFactory._registry["ipc"]',
        "registry:ipc_engine",
        ">=0.17",
        "The backend ipc shares NPU memory on Ascend, and host memory on the CPU.",
    ),
    _replace(
        "nccl-trainer",
        'factory:WeightTransferTrainerFactory._registry["nccl"]',
        "registry:collective_trainer",
        ">=0.28",
        "The trainer's engine must match the one that the backend nccl loads.",
        "nccl-engine",
    ),
    _replace(
        "ipc-trainer",
        'factory:WeightTransferTrainerFactory._registry["ipc"]',
        "registry:ipc_trainer",
        ">=0.27",
        "The trainer's engine must match the one that the backend ipc loads.",
        "ipc-engine",
    ),
    _replace(
        "nccl-init-method",
        "nccl_engine:NCCLWeightTransferEngine.trainer_init",
        "trainer.calls:open_group",
        ">=0.16,<0.28",
        _TRAINER_CALL,
        "nccl-engine",
    ),
    _replace(
        "nccl-init-function",
        "nccl_common:trainer_init",
        "trainer.calls:open_group",
        ">=0.25",
        _TRAINER_CALL,
        "nccl-engine",
    ),
    _replace(
        "nccl-send-keywords",
        "nccl_engine:NCCLWeightTransferEngine.trainer_send_weights",
        "trainer.calls:broadcast",
        ">=0.16,<0.17",
        _TRAINER_CALL,
        "nccl-init-method",
    ),
    _replace(
        "nccl-send",
        "nccl_engine:NCCLWeightTransferEngine.trainer_send_weights",
        "trainer.calls:broadcast_weights",
        ">=0.17,<0.28",
        _TRAINER_CALL,
        "nccl-init-method",
    ),
    Patch(
        id="weights.nccl-send-packed",
        target=(
            f"{_VLLM}.packed_tensor:packed_nccl_broadcast_producer",
            f"{_VLLM}.packed_tensor:packed_broadcast_producer",
        ),
        change=Wrap(Ref(f"{_OURS}.trainer.calls:broadcast_packed")),
        versions=">=0.16",
        guard=off_cuda,
        requires=["weights.nccl-engine"],
        why=_TRAINER_CALL,
        remove_when="vLLM lets a platform supply its weight transfer.",
    ),
    _replace(
        "ipc-send",
        "ipc_engine:IPCWeightTransferEngine.trainer_send_weights",
        "trainer.calls:share_weights",
        ">=0.17,<0.27",
        _TRAINER_CALL,
        "ipc-engine",
    ),
    Patch(
        id="weights.router-bias",
        target="vllm.model_executor.model_loader.reload.utils:get_layer_params_buffers",
        change=Wrap(Ref("vllm_fl.compat.weight_transfer:without_router_bias")),
        versions=">=0.16,<0.20",
        guard=off_cuda,
        needed_for="weight transfer",
        why="A weight update would overwrite the router bias of DeepSeek-V3 with garbage.",
        remove_when="vLLM 0.19 is no longer supported.",
    ),
    _in_front_end("health", "check_health", "Fails /health after an update has broken off."),
    _in_front_end(
        "health-calls",
        "collective_rpc",
        "Keeps /health true while an update occupies the engine core.",
    ),
    _among_engines(
        "relay",
        "core_client:AsyncMPClient.collective_rpc_async",
        "front_end:relay_collective_rpc",
        "Has an update reach every data-parallel engine, or none.",
    ),
    _among_engines(
        "halt",
        "core:DPEngineCoreProc._has_global_unfinished_reqs",
        "dp_barrier:after_step",
        "Engines that share their experts must halt after the same step to take an update.",
    ),
    _among_engines(
        "halt-asleep",
        "core:EngineCore.execute_dummy_batch",
        "dp_barrier:dummy_batch",
        "A sleeping engine must not run its model on the way to that halt.",
    ),
]
