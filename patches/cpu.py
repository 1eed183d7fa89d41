"""The CPU: its own matmul kernels, weights in half precision, and the replay of small steps."""

from patchkit import Patch, Ref, Wrap, WrapCall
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


def _direct_reload(step: str) -> Patch:
    return Patch(
        id=f"cpu.half-weights-{step}-reload",
        target=f"vllm.model_executor.model_loader.reload.direct:{step}_direct_reload",
        change=Wrap(Ref("vllm_fl.devices.cpu.half_weights:as_float32")),
        versions=">=0.35",
        phase="worker",
        guard=on_cpu,
        why="A direct reload must see float32 weights, as the first load did.",
        remove_when="`cpu.half-weights` is removed.",
    )


PATCHES = [
    matmul("cpu", on_cpu),
    Patch(
        id="cpu.half-weights",
        target="vllm.model_executor.model_loader.base_loader:initialize_model",
        change=Wrap(Ref("vllm_fl.devices.cpu.half_weights:initialize_model")),
        versions=">=0.13",
        phase="worker",
        guard=on_cpu,
        aliases=False,  # this module's own name is the one that the loaders call
        why="Keeps a float32 model's large weights in the checkpoint's bfloat16 or float16.",
        remove_when="vLLM lets a weight's dtype differ from the model's.",
    ),
    _direct_reload("begin"),
    _direct_reload("finish"),
    _replay("replay", "gpu.model_runner:GPUModelRunner.execute_model", ">=0.34"),
    _replay("replay-v1", "gpu_model_runner:GPUModelRunner._model_forward", ">=0.13,<0.34"),
]
