"""Tiny bfloat16 checkpoints with sizes that Ascend's operators take."""

from vllm import __version__
from vllm.model_executor.models import registry

from support import models

LACKS_FIXED_MASK = __version__.startswith("0.13.")  # its torch-npu does

_OVERRIDES = {"deepseek": dict(qk_rope_head_dim=16, qk_nope_head_dim=16)}
_MISTRAL = dict(architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=24)


def runs_on_transformers(shape):
    """Newer releases run Qwen2 on transformers' own model, whose rotary embedding is not vLLM's."""
    name = {"qwen2": "Qwen2ForCausalLM", "qwen2-moe": "Qwen2MoeForCausalLM"}.get(shape)
    return bool(name) and registry._VLLM_MODELS[name][0] == "transformers"


def tiny(shape, folder, **overrides):
    """The shape ``mistral`` has a sliding window and, unlike Gemma, may run in float16."""
    base = "llama" if shape == "mistral" else shape
    model = models.tiny(base, folder, **_OVERRIDES.get(shape, {}), **overrides)
    changes = _MISTRAL if shape == "mistral" else {}
    models.edit_config(folder, dtype="bfloat16", torch_dtype="bfloat16", **changes)
    return model
