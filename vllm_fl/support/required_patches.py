"""Checks that the patches which an engine's features need (``needed_for``) are in effect.

An engine does not start unless they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from patchkit import RequiredPatchError
from vllm_fl import _patching
from vllm_fl.support.model_config import MODELSLIM, dynamic_scalings

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig


def require_in_front_end(vllm_config: VllmConfig) -> None:
    """Check the features whose patches are all in the global phase."""
    model, features = vllm_config.model_config, []
    if model is not None and model.quantization:
        features.append("quantization")
    if (transfer := getattr(vllm_config, "weight_transfer_config", None)) is not None:
        features += ["weight transfer", f"weight transfer by {transfer.backend}"]
        if vllm_config.parallel_config.data_parallel_size > 1:
            features.append("weight transfer with data parallelism")
    if features:
        _patching.apply("global")
        _patching.require(*features)


def require_in_worker(
    vllm_config: VllmConfig, why_no_interpreter: Callable[[], str | None]
) -> None:
    """Check the engine's features. Without Triton's interpreter, they need their fallbacks too."""
    model = vllm_config.model_config
    used = [name for name, is_used in _of_engine(vllm_config).items() if is_used]
    _patching.require(*used, *(f"model:{name}" for name in model.architectures))
    try:
        _patching.require(*(f"{name} without Triton" for name in used))
    except RequiredPatchError as error:
        if reason := why_no_interpreter():
            raise RequiredPatchError(
                f"{error}. vLLM's own kernel cannot stand in: {reason}"
            ) from None


def require_for_layers(model: torch.nn.Module, model_config: ModelConfig) -> None:
    """Check the patches for each layer class of a loaded model."""
    _patching.require(*dict.fromkeys(_of_layers(model, model_config.dtype.itemsize < 4)))


def _of_engine(vllm_config: VllmConfig) -> dict[str, object]:
    from vllm import envs

    model, drafts = vllm_config.model_config, vllm_config.speculative_config
    text = model.hf_text_config
    has_experts = getattr(model, "is_moe", True)
    activations = (getattr(text, name, None) for name in ("hidden_act", "activation_function"))
    return {
        "serving": True,
        "sampling": model.runner_type != "pooling",
        "pooling": model.runner_type == "pooling",
        "pipeline parallelism": vllm_config.parallel_config.pipeline_parallel_size > 1,
        "multimodal RoPE": model.uses_mrope,
        "bidirectional attention over images": model.is_multimodal_model and model.is_mm_prefix_lm,
        "MLA": model.use_mla,
        "sparse attention": model.use_mla and hasattr(text, "index_topk"),
        "a quantized checkpoint": model.quantization,
        "a ModelSlim checkpoint": model.quantization == MODELSLIM,
        "dynamic RoPE": any(dynamic_scalings(text)),
        "exact GELU": model.is_multimodal_model or "gelu" in activations,
        "llama_4_scaling_beta": "llama_4_scaling_beta"
        in (getattr(text, "rope_parameters", None) or ()),
        "LoRA": vllm_config.lora_config,
        "LoRA with experts or MLA": vllm_config.lora_config and (has_experts or model.use_mla),
        "LoRA on the Transformers backend": (
            vllm_config.lora_config and model.using_transformers_backend()
        ),
        "speculative decoding": drafts,
        "n-gram drafts": drafts and drafts.method == "ngram",
        "a draft head": drafts and drafts.method != "ngram",
        "sleep mode": model.enable_sleep_mode,
        "a sleeping worker": model.enable_sleep_mode,
        "counting NaNs": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        "trace replay": getattr(model, "enable_trace_replay", False),
    }


def _of_layers(model: torch.nn.Module, is_half: bool) -> Iterator[str]:
    for kind in dict.fromkeys(map(type, model.modules())):
        for base in kind.__mro__:
            yield f"layer:{base.__name__}"
            if is_half:
                yield f"layer:{base.__name__} in half precision"
