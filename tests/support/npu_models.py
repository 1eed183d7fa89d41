"""Tiny bfloat16 checkpoints with sizes that Ascend's operators take."""

from vllm import __version__
from vllm.model_executor.models import registry

from support import models

LACKS_FIXED_MASK = __version__.startswith("0.13.")  # its torch-npu does

# Such a state needs a block of several pages.
_DELTA = dict(head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128)
_OVERRIDES = {
    "deepseek": dict(qk_rope_head_dim=16, qk_nope_head_dim=16),
    "qwen3-next": _DELTA,
    "qwen3.5": _DELTA | dict(linear_num_value_heads=2),
    "lfm2": dict(hidden_size=128, conv_dim=128, block_dim=128),
}
_MISTRAL = dict(architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=24)


def runs_on_transformers(shape):
    """Newer releases run Qwen2 on transformers' own model, whose rotary embedding is not vLLM's."""
    name = {"qwen2": "Qwen2ForCausalLM", "qwen2-moe": "Qwen2MoeForCausalLM"}.get(shape)
    return bool(name) and registry._VLLM_MODELS[name][0] == "transformers"


def tiny(shape, folder, **overrides):
    """The shape ``mistral`` has a sliding window and, unlike Gemma, may run in float16."""
    base = "llama" if shape == "mistral" else shape
    model = models.tiny(base, folder, **_OVERRIDES.get(shape, {}) | overrides)
    changes = {"mistral": _MISTRAL, "qwen3.5": dict(mamba_ssm_dtype="float32")}.get(shape, {})
    models.edit_config(folder, dtype="bfloat16", torch_dtype="bfloat16", **changes)
    return model
