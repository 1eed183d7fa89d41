"""Pipeline, data and expert parallelism, for builds and devices without vLLM's kernels."""

from patchkit import Edit, Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda, without_vllm_kernels

from .waivers import ANSWER_IS_OURS

PATCHES = [
    Patch(
        id="parallel.record-stream",
        target="torch:Tensor.record_stream",
        change=Wrap(Ref("vllm_fl.runner.hooks:record_stream")),
        versions=">=0.34",
        phase="worker",
        guard=off_cuda,
        aliases=False,
        needed_for="pipeline parallelism",
        why="Pipeline stages tie the tokens that they exchange to a stream, which the host lacks.",
        remove_when="torch takes record_stream for a tensor on the host.",
    ),
    Patch(
        id="parallel.receive-at-once",
        target="vllm.v1.worker.gpu.pp_utils:PPHandler.receive",
        change=Edit("self.device.type == 'cpu'", "True"),
        versions=">=0.36",
        phase="worker",
        guard=off_cuda,
        why="A stage would put off receiving the sampled tokens, which hangs the pipeline wherever "
        "a broadcast blocks its sender.",
        remove_when="An Ascend chip has run pipeline stages without it.",
    ),
    Patch(
        id="parallel.no-flashinfer",
        target="vllm.utils.flashinfer:has_flashinfer_comm",
        change=Replace(Ref("vllm_fl.runner.hooks:has_flashinfer_comm")),
        versions=">=0.13",
        phase="worker",
        guard=off_cuda,
        waive=ANSWER_IS_OURS,
        why="vLLM imports FlashInfer's collectives along with its own. They are for NVIDIA GPUs, "
        "and those that vLLM 0.28 pins do not import on Python 3.11.",
        remove_when="vLLM imports them only on CUDA.",
    ),
    Patch(
        id="parallel.refuse-early",
        target="vllm.engine.arg_utils:EngineArgs.create_engine_config",
        change=Wrap(Ref("vllm_fl.support.error_reporting:check_arguments")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        why="Names the flag or the patch, where vLLM would stop first and name none, as for EPLB.",
        remove_when="vLLM asks the platform before it checks the parallel configuration.",
    ),
    Patch(
        id="placement.process-groups",
        target="vllm.distributed.parallel_state:GroupCoordinator.__init__",
        change=Wrap(Ref("vllm_fl.distributed.placement:build_group")),
        versions=">=0.24",
        phase="worker",
        guard=without_vllm_kernels,
        why="On a plugin's platform, vLLM's groups ignore what --device-ids or Ray assigned.",
        remove_when="vLLM maps a group's local rank to a device on every platform.",
    ),
]
