"""Multi-head latent attention (MLA), where vLLM's layer assumes its own kernels."""

from typing import Any

from patchkit import Edit, Patch, Ref, Replace, Wrap, WrapCall
from vllm_fl.guards import off_cuda

from .waivers import ANSWER_IS_OURS

_MODULE = "vllm.model_executor.layers.attention.mla_attention"
_FOR_MLA: dict[str, Any] = dict(needed_for="MLA", probe=Ref("vllm_fl.probes.models:mla"))
_OURS = "vllm_fl.layers.mla"


def _patch(name: str, target: str, to: str, versions: str, why: str, **more: Any) -> Patch:
    return Patch(
        id=f"mla.{name}",
        target=f"{_MODULE}:{target}",
        change=Replace(Ref(f"{_OURS}:{to}")),
        versions=versions,
        phase="worker",
        guard=off_cuda,
        aliases=False,
        why=why,
        remove_when="vLLM lets a backend run a whole MLA step again.",
        **more,
    )


def _sparse(name: str, target: str, change: Edit | Replace | Wrap | WrapCall) -> Patch:
    return Patch(
        id=f"mla.sparse-{name}",
        target=f"vllm.model_executor.models.deepseek_v2:{target}",
        change=change,
        versions=">=0.35",
        phase="worker",
        guard=off_cuda,
        group="mla.sparse",
        needed_for="sparse attention",
        probe=Ref("vllm_fl.probes.models:sparse_attention"),
        why="The indexer of DeepSeek-V3.2 and GLM-5, in torch instead of FP8 kernels.",
        remove_when="vLLM lets a platform supply the indexer.",
    )


PATCHES = [
    _patch(
        "forward",
        "MLAAttention.forward_impl",
        "forward_impl",
        ">=0.16",
        "Hands the whole step to our backend; the layer would split it for vLLM's kernels.",
        **_FOR_MLA,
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
        waive=ANSWER_IS_OURS,
        **_FOR_MLA,
    ),
    _sparse("indexer", "Indexer.forward", Replace(Ref(f"{_OURS}:indexer_forward"))),
    _sparse(
        "projections",
        "Indexer.__init__",
        WrapCall("init_indexer_wk_weights_proj", Ref(f"{_OURS}:init_indexer_projections")),
    ),
    _sparse(
        "unfused",
        "Indexer.process_weights_after_loading",
        Edit("fuse_indexer_wk_weights_proj(self)", "pass"),
    ),
    _sparse("cache", "DeepseekV32IndexerCache.__init__", Wrap(Ref(f"{_OURS}:init_indexer_cache"))),
    _sparse(
        "backend",
        "DeepseekV32IndexerCache.get_attn_backend",
        Replace(Ref(f"{_OURS}:indexer_backend")),
    ),
]
