"""Makes a tiny configuration from the defaults of a configuration class."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from model_census.families import FAMILIES, Family

VOCABULARY = 512
POSITIONS = 512
WINDOW = 21
_FEWEST_LAYERS = 3

# A field takes the value beside its name, unless its default turns the feature off.
_VALUES: dict[str, float] = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "max_position_embeddings": POSITIONS,
    "hidden_size word_embed_proj_dim": 64,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size": 96,
    "num_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads swa_num_key_value_heads": 2,
    "head_dim swa_head_dim": 32,
    # Windows and chunks that the prompts exceed.
    "sliding_window sliding_window_size": WINDOW,
    "attention_chunk_size": 64,  # vLLM wants whole blocks of the cache
    "chunk_size mamba_chunk_size": 16,
    "index_topk": 24,
    # Experts.
    "num_experts num_local_experts n_routed_experts moe_num_experts": 16,
    "num_experts_per_tok num_experts_per_token moe_k moe_topk n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size": 48,
    "shared_intermediate_size": 48,
    # Latent and sparse attention. The latent keeps its size: with another, vLLM may not use MLA.
    "q_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "v_head_dim index_n_heads": 16,
    # Recurrent layers.
    "linear_num_key_heads": 2,
    "linear_num_value_heads linear_num_heads": 4,
    "linear_key_head_dim linear_head_dim mamba_d_state state_size ssm_state_size": 16,
    "linear_value_head_dim": 24,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim": 16,
    "n_groups": 2,
    # Caps that the activations of a tiny model reach.
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 6.0,
    "query_pre_attn_scalar": 24,
}
_SMALLER = {name: value for names, value in _VALUES.items() for name in names.split()}

# A factor of one would hide an implementation that ignores it.
_FACTORS = dict(
    attention_multiplier=0.2,
    embedding_multiplier=3.0,
    logit_scale=0.75,
    logits_scaling=1.25,
    moe_routed_scaling_factor=1.5,
    residual_multiplier=0.7,
    route_scale=1.5,
    routed_scaling_factor=1.5,
)
_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)


def family_of(config_class: Any) -> Family:
    return FAMILIES.get(config_class.model_type, Family())


def tiny_config(config_class: Any) -> Any:
    return config_class(**copy.deepcopy(_settings(config_class)))


def _settings(config_class: Any) -> dict[str, Any]:
    default, own = config_class(), family_of(config_class).settings
    if text_class := config_class.sub_configs.get("text_config"):
        return {"text_config": _settings(text_class), **own}

    fields = {field.name for field in dataclasses.fields(config_class)}
    values = {name: value for name, value in default.to_dict().items() if name in fields}
    settings: dict[str, Any] = _layers(default, values, own.get("num_hidden_layers"))
    for common_name, small in _SMALLER.items():
        name = config_class.attribute_map.get(common_name, common_name)
        if isinstance(value := values.get(name), int | float) and value:
            settings[name] = min(small, value)
    settings |= _FACTORS | {n: token for n, token in _TOKENS.items() if values.get(n) is not None}
    if "kv_lora_rank" in values:  # latent attention has a key for every head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop(config_class.attribute_map.get("head_dim", "head_dim"), None)
    if "original_max_position_embeddings" in (rope := values.get("rope_parameters") or {}):
        unscaled = int(POSITIONS / rope.get("factor", 1))
        settings["rope_parameters"] = rope | {"original_max_position_embeddings": unscaled}
    return {name: value for name, value in settings.items() if name in fields} | own


def _layers(default: Any, values: dict[str, Any], count: int | None) -> dict[str, Any]:
    """The first layers, as many as it takes to have one of each kind."""
    depth = default.num_hidden_layers
    lists = {n: v for n, v in values.items() if isinstance(v, list) and len(v) == depth > 2}
    kinds = list(
        zip(*(v for name, v in lists.items() if name.endswith(("_types", "_type"))), strict=True)
    )
    last = max([*map(kinds.index, kinds), values.get("first_k_dense_replace", 0)])
    count = count or max(last + 1, _FEWEST_LAYERS)
    name = default.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    return {name: count} | {name: value[:count] for name, value in lists.items()}
