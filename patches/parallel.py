"""Pipeline, data and expert parallelism, for builds and devices without vLLM's kernels."""

from patchkit import Patch, Ref, Wrap
from vllm_fl.guards import off_cuda, without_vllm_kernels

PATCHES = [
    Patch(
        id="parallel.record-stream",
        target="torch:Tensor.record_stream",
        change=Wrap(Ref("vllm_fl.shims.streams:record_stream")),
        versions=">=0.34",
        phase="worker",
        guard=off_cuda,
        aliases=False,
        why="Pipeline stages tie the tokens that they exchange to a stream, which the host lacks.",
        remove_when="torch takes record_stream for a tensor on the host.",
    ),
    Patch(
        id="parallel.refuse-early",
        target="vllm.engine.arg_utils:EngineArgs.create_engine_config",
        change=Wrap(Ref("vllm_fl.shims.refusals:check_arguments")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        why="Names the flag to leave out, where vLLM would stop first and name none, as for EPLB.",
        remove_when="vLLM asks the platform before it checks the parallel configuration.",
    ),
]
