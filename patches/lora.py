"""LoRA, for builds and devices without vLLM's kernels."""

from patchkit import Patch, Ref, Wrap, WrapCall
from vllm_fl.guards import active, without_vllm_kernels

_REMOVE_WHEN = "Our experts and our MLA apply adapters."

PATCHES = [
    Patch(
        id="lora.modules",
        target="vllm.lora.utils:get_supported_lora_modules",
        change=Wrap(Ref("vllm_fl.layers.lora:adaptable_modules")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="LoRA with experts or MLA",
        why="Leaves out experts and MLA's kv_b_proj, so that a model's other layers take adapters.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="lora.experts",
        target="vllm.model_executor.layers.fused_moe.layer:FusedMoEFactory",
        change=WrapCall("is_in_target_modules", Ref("vllm_fl.layers.lora:adapts_experts")),
        versions=">=0.36",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="LoRA with experts or MLA",
        why="Leaves out experts where the layer itself decides whether it takes adapters.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="lora.disabled-embeddings",
        target="vllm.lora.model_manager:LoRAModelManager.warn_disabled_embedding_modules",
        change=Wrap(Ref("vllm_fl.layers.lora:refuse_disabled_embeddings")),
        versions=">=0.35",
        phase="worker",
        guard=active,
        needed_for="LoRA",
        why="Refuses an adapter that vLLM would apply without its embeddings and its head.",
        remove_when="vLLM refuses such an adapter.",
    ),
    Patch(
        id="lora.refusal",
        target="vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
        change=Wrap(Ref("vllm_fl.layers.lora:load_adapter")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        why="Says why an adapter for those layers is turned away, and what to do.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="lora.embedding-rows",
        target=(
            "vllm.lora.layers.vocab_parallel_embedding:VocabParallelEmbeddingWithLoRA.forward",
            "vllm.lora.layers.vocal_parallel_embedding:VocabParallelEmbeddingWithLoRA.forward",
        ),
        change=Wrap(Ref("vllm_fl.layers.lora:embed")),
        versions=">=0.13,<0.36",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="LoRA on the Transformers backend",
        probe=Ref("vllm_fl.probes.models:lora_embeddings"),
        why="vLLM's Transformers backend passes a batch of one, whose tokens would all be embedded "
        "with the first token's adapter.",
        remove_when="vLLM 0.35 is no longer supported.",
    ),
]
