"""Mixture-of-experts layers: their routers and their experts."""

from patchkit import Add, Edit, Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda, without_vllm_kernels

_MOE = "vllm.model_executor.layers.fused_moe"
_ROUTER = f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter._compute_routing"
_UNQUANTIZED = f"{_MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"
_REMOVE_WHEN = "vLLM lets a platform choose the router."

_LAYER, _CONFIG = "layer:FusedMoE.__init__", "config:FusedMoEConfig.__post_init__"
_CUDA, _OR_XPU = "current_platform.is_cuda_alike()", " or current_platform.is_xpu()"


def _ungated(name: str, versions: str, target: str, test: str) -> Patch:
    return Patch(
        id=f"moe.ungated{name}",
        target=f"{_MOE}.{target}",
        change=Edit(f"not ({test})", "False"),
        versions=versions,
        phase="worker",
        guard=without_vllm_kernels,
        why="vLLM allows experts without a gate, as in Nemotron-H, only on its own platforms.",
        remove_when="vLLM asks the experts' method whether it takes them.",
    )


PATCHES = [
    _ungated("", ">=0.36", _CONFIG, f"{_CUDA}{_OR_XPU} or current_platform.is_cpu()"),
    _ungated("-0-24", ">=0.24,<0.36", _CONFIG, _CUDA + _OR_XPU),
    _ungated("-0-21", ">=0.21,<0.24", _LAYER, _CUDA + _OR_XPU),
    _ungated("-0-15", ">=0.15,<0.21", _LAYER, _CUDA),
    _ungated("-0-13", ">=0.13,<0.15", _LAYER, "current_platform.is_cuda()"),
    Patch(
        id="moe.experts",
        # CustomOp.register_oot would write this entry, but a patch is left out if vLLM changes.
        target=tuple(
            f'vllm.model_executor.custom_op:{owner}op_registry_oot["UnquantizedFusedMoEMethod"]'
            for owner in ("", "CustomOp.")
        ),
        change=Add(Ref("vllm_fl.layers.moe:DispatchedExperts")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        uses=[f"{_UNQUANTIZED}.forward_native", f"{_UNQUANTIZED}.forward_cuda"],
        needed_for="layer:UnquantizedFusedMoEMethod",
        probe=Ref("vllm_fl.probes.models:grouped_routing"),
        why="Runs unquantized experts through our operators, instead of vLLM's kernels.",
        remove_when="vLLM has experts in torch that a platform can choose.",
    ),
    Patch(
        id="moe.grouped-topk-router",
        target=_ROUTER,
        change=Wrap(Ref("vllm_fl.layers.moe_router:compute_routing")),
        versions=">=0.15",
        phase="worker",
        guard=without_vllm_kernels,
        # Our router copies these functions' logic, so a change to them must show as drift.
        uses=[_ROUTER, f"{_MOE}.router.grouped_topk_router:grouped_topk"],
        probe=Ref("vllm_fl.probes.models:grouped_routing"),
        why="Routes grouped experts in float32, with the device's fastest kernel.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="moe.grouped-topk",
        target=f"{_MOE}.fused_moe:grouped_topk",
        change=Wrap(Ref("vllm_fl.layers.moe_router:grouped_topk")),
        versions=">=0.13,<0.15",
        phase="worker",
        guard=without_vllm_kernels,
        probe=Ref("vllm_fl.probes.models:grouped_routing"),
        why="The same for releases in which the MoE layer routes by itself.",
        remove_when="vLLM 0.14 is no longer supported.",
    ),
    Patch(
        id="moe.float32-gate",
        target=f"{_MOE}.router.gate_linear:GateLinear.set_out_dtype",
        change=Wrap(Ref("vllm_fl.layers.moe_router:keep_float32")),
        versions=">=0.17,<0.21",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="layer:DeepseekV2MoE",
        probe=Ref("vllm_fl.probes.models:grouped_routing"),
        why="DeepSeek's router logits would be cast to bfloat16, which changes the experts chosen.",
        remove_when="vLLM 0.20 is no longer supported.",
    ),
    Patch(
        id="moe.identity-experts",
        target=f"{_MOE}.fused_moe:zero_experts_compute_triton",
        change=Replace(Ref("vllm_fl.layers.moe_router:identity_experts")),
        versions=">=0.20",
        phase="worker",
        guard=off_cuda,
        uses=[f"{_MOE}.fused_moe:compute_identity_kernel"],
        needed_for="model:LongcatFlashForCausalLM",
        probe=Ref("vllm_fl.probes.models:identity_experts"),
        why="LongCat's experts that pass their input on, in torch instead of Triton.",
        remove_when=_REMOVE_WHEN,
    ),
]
