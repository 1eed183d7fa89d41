"""Corrections to vLLM's own models (see ``docs/census.md``), and Beam's kernels in torch.

Once vLLM fixes a fault, our correction could apply on top of the fix. So each lists its target in
``uses``: if that has changed, the patch is left out and the model refused, until its probe has run.
Each cites the publisher's own code, since transformers is not always right either.
"""

from dataclasses import replace

from patchkit import Edit, Patch, Ref, Replace, Wrap, WrapCall
from vllm_fl.guards import active, off_cuda

_MODELS = "vllm.model_executor.models"
_GITHUB = "https://github.com"
# The publishers wrote these files together with Hugging Face.
_TRANSFORMERS = f"{_GITHUB}/huggingface/transformers/blob/main/src/transformers/models"


def _correction(name: str, target: str, hook: str, *, call: str = "", **fields: object) -> Patch:
    reference = Ref(f"vllm_fl.models.corrections:{hook}")
    patch = Patch(
        id=f"models.{name}",
        target=target,
        change=WrapCall(call, reference) if call else Wrap(reference),
        phase="worker",
        guard=active,
        uses=[target],
        probe=Ref(f"vllm_fl.probes.models:{name.replace('-', '_')}"),
        why=str(fields.pop("why")),
        remove_when="`patchkit verify` calls it unneeded.",
    )
    return replace(patch, **fields)  # type: ignore[arg-type]


def _mimo(name: str, module: str, **fields: object) -> Patch:
    return _correction(
        name,
        f"{_MODELS}.{module}:MiMoV2Attention.__init__",
        "widen_window",
        call="Attention",
        needed_for="layer:MiMoV2Attention",
        why="In SGLang, which Xiaomi recommends and ran its reinforcement learning on, the window "
        "counts the tokens before the query. vLLM counts the query too.",
        upstream=f"{_GITHUB}/sgl-project/sglang/blob/036179f9e2a5b95c1ffd0f231a1db3878acdf337"
        "/python/sglang/srt/models/mimo_v2.py",
        **fields,
    )


def _cohere(name: str, module: str, layer: str, versions: str) -> Patch:
    return _correction(
        name,
        f"{_MODELS}.{module}:{layer}.__init__",
        "widen_window",
        call="Attention",
        versions=versions,
        needed_for=f"layer:{layer}",
        why="Cohere trains with a window that counts the tokens before the query. Up to 0.28, "
        "vLLM counts the query too.",
        upstream=f"{_GITHUB}/vllm-project/vllm/blob/42bfd6068bc6ce7efb6d6276361f9adf51a54169"
        "/tests/cohere/cpu/test_cohere_swa_window.py",
    )


def _modernbert(name: str, versions: str, sites: int) -> Patch:
    return Patch(
        id=f"models.{name}",
        target=f"{_MODELS}.modernbert:ModernBertAttention.__init__",
        change=Edit("config.local_attention // 2", "__old__ + 1", count=sites),
        versions=versions,
        phase="worker",
        guard=active,
        needed_for="layer:ModernBertAttention",
        # From 0.24, vLLM's window is correct with transformers 5, so a probe shows nothing.
        probe=Ref("vllm_fl.probes.models:modernbert_window") if sites == 2 else None,
        why="A token would see one token less to each side.",
        upstream=f"{_TRANSFORMERS}/modernbert/modeling_modernbert.py",
        remove_when="vLLM 0.31 is no longer supported.",
    )


def _beam(module: str, name: str, *helpers: str) -> Patch:
    place = f"vllm.models.beam.nvidia.{module}"
    return Patch(
        id=f"models.beam-{name.replace('_', '-')}",
        target=f"{place}:beam_{name}",
        change=Replace(Ref(f"vllm_fl.models.beam:{name}")),
        versions=">=0.35",
        phase="worker",
        guard=off_cuda,
        uses=[f"{place}:{each}" for each in (f"_{name}_kernel", *helpers)],
        needed_for="model:BeamForCausalLM",
        probe=Ref("vllm_fl.probes.models:beam"),
        why="One of Beam's fused kernels, in torch instead of Triton.",
        remove_when="vLLM has a path in torch for this model.",
    )


PATCHES = [
    _beam("layernorm", "rms_norm"),
    _beam("layernorm", "norm_residual_norm", "_boundary_math"),
    _beam("activation", "silu_mul"),
    _beam("activation", "softcap_logits"),
    _beam("attention_ops", "output_gate"),
    _beam("attention_ops", "qk_norm_rope"),
    _correction(
        "apertus-activation",
        f"{_MODELS}.apertus:ApertusMLP.__init__",
        "in_the_models_dtype",
        call="XIELU",
        versions=">=0.13",
        needed_for="layer:ApertusMLP",
        why="The activation's parameters would be bfloat16 in a model of any dtype.",
        upstream=f"{_TRANSFORMERS}/apertus/modeling_apertus.py",
    ),
    _cohere("cohere-window", "commandr", "CohereAttention", ">=0.13,<0.29"),
    _cohere("cohere-moe-window", "cohere2_moe", "Cohere2MoeAttention", ">=0.21,<0.29"),
    _correction(
        "gemma3n-embeddings",
        f"{_MODELS}.gemma3n:Gemma3nForCausalLM.forward",
        "embed_for_each_layer",
        versions=">=0.13",
        needed_for="model:Gemma3nForCausalLM",
        why="On text alone, the layers would not get their own embeddings of the tokens.",
        upstream=f"{_GITHUB}/google-deepmind/gemma/blob/main/gemma/gm/nn/gemma3n/_transformer.py",
    ),
    _correction(
        "laguna-bias",
        "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner.load_weights",
        "load_routers_bias",
        versions=">=0.26",
        needed_for="model:LagunaForCausalLM",
        why="A router's bias that the checkpoint keeps among the experts would not be loaded.",
        upstream=f"{_TRANSFORMERS}/laguna/modeling_laguna.py",
    ),
    _mimo("mimo-window", "mimo_v2", versions=">=0.21"),
    # No probe: the transformers that these releases use has no MiMo to compare with.
    _mimo("mimo-window-0-14", "mimo_v2_flash", versions=">=0.14,<0.21", probe=None),
    _correction(
        "ministral-scale",
        f"{_MODELS}.mistral:MistralAttention.__init__",
        "scale_far_queries",
        versions=">=0.30",  # older releases refuse such a checkpoint
        needed_for="llama_4_scaling_beta",
        why="vLLM reads the scale of far queries only from Mistral's own format.",
        upstream=f"{_TRANSFORMERS}/ministral3/convert_ministral3_weights_to_hf.py",
    ),
    _modernbert("modernbert-window", ">=0.24,<0.32", sites=1),
    _modernbert("modernbert-window-0-13", ">=0.13,<0.24", sites=2),
    _correction(
        "phimoe-bias",
        f"{_MODELS}.phimoe:PhiMoEForCausalLM.compute_logits",
        "with_bias",
        call="self.logits_processor",
        versions=">=0.13",
        needed_for="model:PhiMoEForCausalLM",
        why="The logits would lack the bias of lm_head.",
        upstream=f"{_TRANSFORMERS}/phimoe/modeling_phimoe.py",
    ),
    _correction(
        "phimoe-router",
        f"{_MODELS}.transformers.base:replace_linear_class",
        "spare_router",
        versions=">=0.24",
        needed_for="model:PhimoeForCausalLM",
        why="The Transformers backend would take the router, an nn.Linear, for a plain layer.",
        upstream=f"{_TRANSFORMERS}/phimoe/modeling_phimoe.py",
    ),
]
