"""Mixture-of-experts routing."""

from patchkit import Patch, Ref, Wrap
from vllm_fl.guards import without_vllm_kernels

_MOE = "vllm.model_executor.layers.fused_moe"
_ROUTER = f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter._compute_routing"
_REMOVE_WHEN = "vLLM lets a platform choose the router."

PATCHES = [
    Patch(
        id="moe.grouped-topk-router",
        target=_ROUTER,
        change=Wrap(Ref("vllm_fl.layers.router:compute_routing")),
        versions=">=0.15",
        phase="worker",
        guard=without_vllm_kernels,
        uses=[_ROUTER],  # we follow its rules, so a change to them must show as drift
        why="Routes grouped experts in float32, with the device's fastest kernel.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="moe.grouped-topk",
        target=f"{_MOE}.fused_moe:grouped_topk",
        change=Wrap(Ref("vllm_fl.layers.router:grouped_topk")),
        versions=">=0.13,<0.15",
        phase="worker",
        guard=without_vllm_kernels,
        why="The same for releases in which the MoE layer routes by itself.",
        remove_when="vLLM 0.14 is no longer supported.",
    ),
    Patch(
        id="moe.float32-gate",
        target=f"{_MOE}.router.gate_linear:GateLinear.set_out_dtype",
        change=Wrap(Ref("vllm_fl.layers.router:keep_float32")),
        versions=">=0.17",
        phase="worker",
        guard=without_vllm_kernels,
        why="DeepSeek's router logits would be cast to bfloat16, which changes the experts chosen.",
        remove_when="vLLM keeps router logits in float32 on every platform.",
    ),
]
