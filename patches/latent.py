"""Multi-head latent attention (MLA), where vLLM's layer assumes its own kernels."""

from patchkit import Patch, Ref, Replace, Wrap
from vllm_fl.guards import off_cuda

_MODULE = "vllm.model_executor.layers.attention.mla_attention"
_SPARSE = "vllm_fl.layers.sparse"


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


def _sparse(name: str, target: str, change: Replace | Wrap) -> Patch:
    return Patch(
        id=f"mla.sparse-{name}",
        target=f"vllm.model_executor.models.deepseek_v2:{target}",
        change=change,
        versions=">=0.35",
        phase="worker",
        guard=off_cuda,
        group="mla.sparse",
        why="The indexer of DeepSeek-V3.2 and GLM-5, in torch instead of FP8 kernels.",
        remove_when="vLLM lets a platform supply the indexer.",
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
    _sparse("indexer", "Indexer.forward", Replace(Ref(f"{_SPARSE}:choose"))),
    _sparse("cache", "DeepseekV32IndexerCache.__init__", Wrap(Ref(f"{_SPARSE}:build_cache"))),
    _sparse(
        "backend", "DeepseekV32IndexerCache.get_attn_backend", Replace(Ref(f"{_SPARSE}:backend_of"))
    ),
]
