"""The CPU: its own matmul kernels, and the replay of small steps."""

from patchkit import Patch, Ref, WrapCall
from vllm_fl.guards import on_cpu

from .devices import matmul


def _replay(name: str, target: str, versions: str) -> Patch:
    return Patch(
        id=f"cpu.{name}",
        target=f"vllm.v1.worker.{target}",
        change=WrapCall("self.model", Ref("vllm_fl.devices.cpu.replay:forward")),
        versions=versions,
        phase="worker",
        guard=on_cpu,
        why="Repeats a small step's kernels without the model's Python, as a CUDA graph does.",
        remove_when="vLLM lets a platform supply graphs for the CPU.",
    )


PATCHES = [
    matmul("cpu", on_cpu),
    _replay("replay", "gpu.model_runner:GPUModelRunner.execute_model", ">=0.34"),
    _replay("replay-v1", "gpu_model_runner:GPUModelRunner._model_forward", ">=0.13,<0.34"),
]
