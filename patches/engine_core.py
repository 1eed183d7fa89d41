"""The hooks on vLLM's engine core that sleep mode, weight transfer and LoRA share."""

from patchkit import Patch, Ref, Wrap
from vllm_fl.guards import without_vllm_kernels

_NOT_READY = "Holds requests during a sleep or a weight update, and fails them if weights are lost."


def _hook(name: str, method: str, hook: str, why: str) -> Patch:
    return Patch(
        id=f"core.{name}",
        target=f"vllm.v1.engine.core:EngineCore.{method}",
        change=Wrap(Ref(f"vllm_fl.engine_core:{hook}")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        group="core.hooks",
        needed_for=("sleep mode", "weight transfer", "LoRA"),
        why=why,
        remove_when="vLLM's engine core knows when its workers cannot serve a request.",
    )


PATCHES = [
    _hook(
        "calls",
        "collective_rpc",
        "collective_rpc",
        "Checks a weight update on all workers before any loads it, and follows their sleep.",
    ),
    _hook(
        "requests",
        "add_request",
        "add_request",
        "Fails a request to a sleeping engine, or with an adapter that would end the engine.",
    ),
    _hook("step", "step", "step", _NOT_READY),
    _hook("queued-step", "step_with_batch_queue", "step", _NOT_READY),
]
