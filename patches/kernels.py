"""Compiled kernels that vLLM calls with no fallback, for builds and devices that lack them."""

from patchkit import Patch, Ref, Replace
from vllm_fl.guards import on_cuda_without_kernels, without_vllm_kernels

from .waivers import NEVER_RUNS

_FIX_PASS = "fix_functionalization:FixFunctionalizationPass.__call__"
_REMOVE_WHEN = "vLLM falls back to torch where the kernel is missing."

PATCHES = [
    Patch(
        id="kernels.topk-softmax",
        target="vllm._custom_ops:topk_softmax",
        change=Replace(Ref("vllm_fl.layers.moe_router:topk_softmax")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        aliases=False,  # vLLM always calls it through its module
        probe=Ref("vllm_fl.probes.models:topk_softmax"),
        why="Plain top-k routing, through our operators.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="kernels.topk-sigmoid",
        target="vllm._custom_ops:topk_sigmoid",
        change=Replace(Ref("vllm_fl.layers.moe_router:topk_sigmoid")),
        versions=">=0.15",
        phase="worker",
        guard=without_vllm_kernels,
        aliases=False,
        probe=Ref("vllm_fl.probes.models:topk_sigmoid"),
        why="Top-k routing by sigmoid scores, through our operators.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="kernels.fix-functionalization",
        target=(
            f"vllm.compilation.passes.utility.{_FIX_PASS}",
            f"vllm.compilation.{_FIX_PASS}",
        ),
        change=Replace(Ref("vllm_fl.runner.hooks:leave_graph")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        waive=NEVER_RUNS,
        why="This compiler pass speeds up vLLM's own kernels, and raises where they are missing.",
        remove_when="The pass looks only for kernels that exist.",
    ),
    Patch(
        id="kernels.warm-up",
        target="vllm.v1.worker.gpu_worker:kernel_warmup",
        change=Replace(Ref("vllm_fl.runner.hooks:skip_warm_up")),
        versions=">=0.24",
        phase="worker",
        guard=without_vllm_kernels,
        aliases=False,
        waive=NEVER_RUNS,
        why="To warm up the kernels of some models, vLLM imports them for every model, and raises.",
        remove_when="vLLM imports only the warm-ups that the model needs.",
    ),
    Patch(
        id="kernels.repetition-penalties",
        target="vllm._custom_ops:apply_repetition_penalties_cuda",
        change=Replace(Ref("vllm._custom_ops:apply_repetition_penalties_torch")),
        versions=">=0.13,<0.34",
        phase="worker",
        guard=on_cuda_without_kernels,
        needed_for="sampling",
        probe=Ref("vllm_fl.probes.sampling:repetition_penalties"),
        why="vLLM takes its compiled kernel for any CUDA tensor.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="kernels.top-p-once",
        target="vllm.v1.sample.ops.topk_topp_triton:_SPLIT_MAX_BATCH",
        change=Replace(0),
        versions=">=0.30,<0.36",
        phase="worker",
        guard=on_cuda_without_kernels,
        aliases=False,
        needed_for="sampling",
        probe=Ref("vllm_fl.probes.sampling:top_k_top_p"),
        why="On a plugin's GPU, two kernels would each apply top-p to some rows of a small batch.",
        remove_when="vLLM 0.35 is no longer supported.",
    ),
    Patch(
        id="kernels.weak-ref-tensor",
        target="vllm.utils.torch_utils:weak_ref_tensor",
        change=Replace(Ref("vllm_fl.runner.hooks:weak_ref_tensor")),
        versions=">=0.13",
        phase="worker",
        guard=on_cuda_without_kernels,
        why="CUDA graphs need views that do not keep their memory allocated.",
        remove_when=_REMOVE_WHEN,
    ),
]
