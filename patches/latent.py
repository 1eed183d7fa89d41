"""Multi-head latent attention (MLA), where vLLM's layer assumes its own kernels."""

from patchkit import Patch, Ref, Replace
from vllm_fl.guards import off_cuda

_MODULE = "vllm.model_executor.layers.attention.mla_attention"


def _patch(name: str, target: str, to: str, versions: str, why: str) -> Patch:
    return Patch(
        id=f"mla.{name}",
        target=f"{_MODULE}:{target}",
        change=Replace(Ref(f"vllm_fl.layers.latent:{to}")),
        versions=versions,
        phase="worker",
        guard=off_cuda,
        aliases=False,
        why=why,
        remove_when="vLLM lets a backend run a whole MLA step again.",
    )


PATCHES = [
    _patch(
        "forward",
        "MLAAttention.forward_impl",
        "forward",
        ">=0.16",
        "Hands the whole step to our backend; the layer would split it for vLLM's kernels.",
    ),
    _patch(
        "weights",
        "MLAAttention.process_weights_after_loading",
        "keep_weights",
        ">=0.16",
        "We read the projection's own weight, so the layer need keep no second form of it.",
    ),
    _patch(
        "prefill-backend",
        "get_mla_prefill_backend",
        "no_prefill_backend",
        ">=0.21",
        "The layer asks for one of vLLM's prefill kernels, and raises where there is none.",
    ),
]
