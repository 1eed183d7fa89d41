"""Refuses or corrects the checkpoints whose configuration vLLM would misread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from vllm_fl._log import info_once
from vllm_fl.support import releases, unsupported

if TYPE_CHECKING:
    from vllm.config import ModelConfig

MODELSLIM = "ascend"
"""The quantization method of ModelSlim's checkpoints on any device, as vllm-ascend names it."""


def without_dynamic_rope(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    """Hook for ``_get_and_verify_max_len``: limits a dynamic-RoPE model to its trained length.

    Up to there, dynamic scaling changes nothing. Beyond it, a token's angles depend on its
    request's length, and vLLM uses the longest request of the batch, or one length for all.
    """
    from vllm.platforms import current_platform

    config, asked = kwargs["hf_config"], kwargs["max_model_len"]
    if not (scalings := list(dynamic_scalings(config))):
        return original(*args, **kwargs)
    trained = config.max_position_embeddings
    if (asked or 0) > trained:
        feature = f"dynamic RoPE scaling past the trained length of {trained} tokens"
        advice = f"Leave out --max-model-len, or pass at most {trained}"
        unsupported.refuse([feature], current_platform.device_name, advice)
    for scaling in scalings:
        scaling.update(dict.fromkeys({"type", "rope_type"} & scaling.keys(), "default"))
        scaling.pop("factor", None)
    if asked is None:
        info_once(f"this model scales RoPE dynamically, so it is served up to {trained} tokens")
    return original(*args, **kwargs)


def check_rope(model: ModelConfig | None) -> None:
    """Refuse the RoPE scalings that older releases get wrong."""
    from vllm.platforms import current_platform

    if model is None or releases.is_in(">=0.35"):
        return
    text, key = model.hf_text_config, "original_max_position_embeddings"
    is_ministral = any("llama_4_scaling_beta" in each for each in rope_scalings(text, "yarn"))
    if is_ministral and not releases.is_in(">=0.30"):  # its YaRN does not read mscale_all_dim
        feature = "Ministral 3's RoPE scaling in transformers' format"
        advice = "Take the checkpoint in Mistral's own format, or vLLM 0.30 or later"
        unsupported.refuse([feature], current_platform.device_name, advice)
    # The Transformers backend scales every request of a batch alike.
    for scaling in rope_scalings(text, "longrope"):
        trained = scaling.get(key) or getattr(text, key, text.max_position_embeddings)
        if model.max_model_len > trained and model.using_transformers_backend():
            feature = "LongRoPE past the original length, on the Transformers backend"
            advice = f"Pass --max-model-len {trained}, or take vLLM 0.35 or later"
            unsupported.refuse([feature], current_platform.device_name, advice)


def dynamic_scalings(config: Any) -> Iterator[dict[str, Any]]:
    """Yield a model's dynamic RoPE scalings, except Hunyuan's and Nomic's, which are fixed."""
    for scaling in rope_scalings(config, "dynamic"):
        is_fixed = {"alpha", "max_trained_positions"} & scaling.keys()
        if not (is_fixed or hasattr(config, "max_trained_positions")):
            yield scaling


def rope_scalings(config: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the RoPE parameters of type ``kind``, of the model or of one of its layer types."""
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(table := getattr(config, name, None), dict):
            for scaling in (table, *table.values()):
                if isinstance(scaling, dict) and kind in map(scaling.get, ("rope_type", "type")):
                    yield scaling


def correct_video_normalization(model: ModelConfig | None) -> None:
    """Leave normalization to the processors where a checkpoint's images and videos differ in it.

    From 0.28, vLLM normalizes both on the device, with the image processor's mean and deviation.
    """
    multimodal = model and model.multimodal_config
    if not (model and multimodal and getattr(multimodal, "mm_device_do_normalize", False)):
        return
    from vllm.transformers_utils.processor import cached_processor_from_config

    def normalization(part: object) -> list[object]:
        names = ("do_normalize", "do_rescale", "rescale_factor", "image_mean", "image_std")
        values = (getattr(part, name, None) for name in names)
        return [list(value) if isinstance(value, tuple) else value for value in values]

    processor = cached_processor_from_config(model)
    images, videos = (getattr(processor, f"{x}_processor", None) for x in ("image", "video"))
    if videos is not None and normalization(videos) != normalization(images):
        multimodal.mm_device_do_normalize = False
