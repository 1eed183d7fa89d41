"""Tiny bfloat16 checkpoints with sizes that Ascend's operators take."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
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


def widen_router_margins(model):
    """Make each token's experts depend on its id alone, and by a margin that no rounding crosses.

    The first features of the residual stream say which experts: positive for the chosen, in pairs
    from different groups. No layer writes to those features, and the routers read nothing else.
    """
    file = Path(model, "model.safetensors")
    weights = {name: x.clone() for name, x in load_file(file).items()}
    config = json.loads(Path(model, "config.json").read_text())
    experts = next(len(x) for name, x in weights.items() if name.endswith("mlp.gate.weight"))
    table, generator = weights["model.embed_tokens.weight"], torch.Generator().manual_seed(0)
    for row in table:
        row[:experts] = -1 - torch.rand(experts, generator=generator)
        groups = row[:experts].view(-1, 4)
        chosen = torch.randperm(len(groups), generator=generator)
        for group in chosen[: config["num_experts_per_tok"] // 2]:
            groups[group, torch.randperm(4, generator=generator)[:2]] *= -1
    for name, x in weights.items():
        if name.endswith("mlp.gate.weight"):
            x.copy_(4 * torch.eye(*x.shape))
        elif name.endswith("post_attention_layernorm.weight"):
            x[:experts] = 1
        elif re.search(r"(o_proj|down_proj)(\.weight)?$", name):
            x[..., :experts, :] = 0
    save_file(weights, file, {"format": "pt"})
