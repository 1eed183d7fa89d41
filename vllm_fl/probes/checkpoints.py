"""Tiny random checkpoints, and transformers as the reference for any checkpoint."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB = 512

# Weights this large make every token depend on its whole context.
BASE: dict[str, Any] = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=1024,
    initializer_range=0.2,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
GEMMA = dict(
    head_dim=16,
    sliding_window=24,
    query_pre_attn_scalar=16,
    tie_word_embeddings=True,
    layer_types=["sliding_attention", "full_attention"],
)
DEEPSEEK = dict(
    num_key_value_heads=4,
    moe_intermediate_size=32,
    n_routed_experts=16,
    n_shared_experts=1,
    num_experts_per_tok=4,
    first_k_dense_replace=1,
    num_hidden_layers=3,
    routed_scaling_factor=2.5,
    norm_topk_prob=True,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    kv_lora_rank=32,
    qk_rope_head_dim=8,
    qk_nope_head_dim=24,
    v_head_dim=16,
)
EXPERTS = dict(moe_intermediate_size=32, num_experts=8, num_experts_per_tok=2)
LINEAR = dict(
    head_dim=32,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    num_hidden_layers=3,
    layer_types=["linear_attention", "linear_attention", "full_attention"],
)
MAMBA = dict(mamba_n_heads=8, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=16)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_NO_SCALING = dict(rope_type="default", rope_theta=1e4)
COHERE = dict(
    sliding_window=16,
    layer_types=["sliding_attention", "full_attention"],
    logit_scale=1.0,
    tie_word_embeddings=True,
)
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-next": (
        "qwen3_next",
        BASE | LINEAR | EXPERTS | dict(shared_expert_intermediate_size=32),
    ),
    "qwen3.5": ("qwen3_5_text", BASE | LINEAR),
    "mamba2": (
        "mamba2",
        BASE | dict(num_heads=8, head_dim=16, n_groups=1, state_size=16, chunk_size=32),
    ),
    "falcon-h1": ("falcon_h1", BASE | MAMBA | dict(mamba_d_ssm=128, mamba_chunk_size=32)),
    "lfm2": (
        "lfm2",
        BASE
        | dict(layer_types=["conv", "full_attention"], tie_word_embeddings=True)
        | dict(block_multiple_of=16, conv_dim=64, block_dim=64),
    ),
    "gpt-oss": (
        "gpt_oss",
        BASE | dict(head_dim=16, num_local_experts=8, num_experts_per_tok=2, sliding_window=24),
    ),
    "llama4": (
        "llama4_text",
        BASE
        | dict(head_dim=16, num_local_experts=4, intermediate_size_mlp=96, floor_scale=32)
        | dict(attention_chunk_size=128, no_rope_layers=[1, 0]),
    ),
    "gemma4": (
        "gemma4_text",
        BASE
        | dict(head_dim=16, global_head_dim=32, sliding_window=24, tie_word_embeddings=True)
        | dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=16)
        | dict(num_hidden_layers=4, num_kv_shared_layers=2)
        | dict(layer_types=["sliding_attention", "full_attention"] * 2),
    ),
    "llama": ("llama", BASE),
    "qwen2": ("qwen2", BASE),
    "gemma2": (
        "gemma2",
        BASE | GEMMA | dict(attn_logit_softcapping=2.0, hidden_act="gelu_pytorch_tanh"),
    ),
    "cohere2": ("cohere2", BASE | COHERE),
    "cohere2-moe": ("cohere2_moe", BASE | COHERE | dict(head_dim=16, num_experts=4)),
    "gemma3": ("gemma3_text", BASE | GEMMA),
    "bloom": ("bloom", dict(vocab_size=VOCAB, hidden_size=64, n_head=4, initializer_range=0.5)),
    "moonlight": ("deepseek_v3", BASE | DEEPSEEK | dict(n_group=1, topk_group=1, q_lora_rank=None)),
    "deepseek": ("deepseek_v3", BASE | DEEPSEEK | dict(n_group=4, topk_group=2, q_lora_rank=32)),
    "qwen2-moe": (
        "qwen2_moe",
        BASE | EXPERTS | dict(shared_expert_intermediate_size=64, norm_topk_prob=False),
    ),
    "qwen3-moe": (
        "qwen3_moe",
        BASE | EXPERTS | dict(head_dim=16),
    ),
    # These have patches of their own. Some settings are published ones that only vLLM reads.
    "apertus": ("apertus", BASE | dict(rope_parameters=_NO_SCALING)),
    "deepseek-v3.2": (
        "deepseek_v32",
        BASE
        | DEEPSEEK
        | dict(n_group=4, topk_group=2, q_lora_rank=32)
        | dict(index_topk=24, index_n_heads=16, index_head_dim=16),
    ),
    "gemma3n": (
        "gemma3n_text",
        BASE
        | dict(head_dim=16, sliding_window=24, tie_word_embeddings=True, laurel_rank=8)
        | dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=16)
        | dict(layer_types=[_SLIDING, _FULL], num_kv_shared_layers=0)
        | dict(intermediate_size=[96, 96], activation_sparsity_pattern=[0.95, 0.0]),
    ),
    "beam": (
        "beam",
        BASE
        | dict(head_dim=32, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=32)
        | dict(n_group=4, topk_group=2, final_logit_softcapping=4.0, sliding_window=24)
        | dict(layer_types=[_SLIDING, _FULL], mlp_layer_types=["dense", "sparse"]),
    ),
    "laguna": (
        "laguna",
        BASE
        | EXPERTS
        | dict(head_dim=32, shared_expert_intermediate_size=32, sliding_window=24)
        | dict(layer_types=[_FULL, _SLIDING], num_attention_heads_per_layer=[4, 6]),
    ),
    "longcat": (
        "longcat_flash",
        BASE
        | dict(num_layers=1, num_key_value_heads=4, ffn_hidden_size=96, expert_ffn_hidden_size=32)
        | dict(n_routed_experts=8, zero_expert_num=8, moe_topk=4, zero_expert_type="identity")
        | dict(kv_lora_rank=32, q_lora_rank=32, v_head_dim=16, head_dim=8, qk_head_dim=32)
        | dict(qk_rope_head_dim=8, qk_nope_head_dim=24, moe_intermediate_size=32)
        | dict(mla_scale_q_lora=True, mla_scale_kv_lora=True),
    ),
    "mimo": (
        "mimo_v2_flash",
        BASE
        | dict(head_dim=48, v_head_dim=32, swa_head_dim=48, swa_v_head_dim=32)
        | dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=32)
        | dict(hybrid_layer_pattern=[0, 1], moe_layer_freq=[0, 1], layernorm_epsilon=1e-5)
        | dict(sliding_window=21, sliding_window_size=20, add_swa_attention_sink_bias=True)
        | dict(swa_num_attention_heads=4, swa_num_key_value_heads=4, partial_rotary_factor=0.334)
        | dict(rope_theta=5e6, swa_rope_theta=1e4),
    ),
    "ministral3": (
        "ministral3",
        BASE
        | dict(head_dim=16)
        | dict(
            rope_parameters=dict(rope_type="yarn", rope_theta=1e4, factor=16.0)
            | dict(original_max_position_embeddings=64, llama_4_scaling_beta=0.1)
            | dict(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
        ),
    ),
    "phimoe": ("phimoe", BASE | dict(num_local_experts=4, attention_bias=True, lm_head_bias=True)),
    "zaya": (
        "zaya",
        BASE
        | dict(head_dim=32, num_experts=8, moe_intermediate_size=32, router_hidden_size=16)
        | dict(layer_types=["hybrid", "hybrid_sliding"], sliding_window=24),
    ),
}


def tiny(
    shape: str,
    folder: str | Path,
    seed: int = 0,
    stored: torch.dtype = torch.float32,
    **overrides: Any,
) -> str:
    """Save a random checkpoint of one of ``SHAPES``, and return its folder."""
    model_type, settings = SHAPES[shape]
    config = own_class(CONFIG_MAPPING_NAMES, model_type)(**(settings | overrides))
    torch.manual_seed(seed)
    model = roughen(own_class(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, model_type)(config).float())
    if shape.startswith(("gemma", "lfm2")):  # with tied embeddings it would only echo
        model.get_input_embeddings().weight.data *= 0.1
    if shape == "gemma3n":  # transformers 4 would save it under the multimodal model's names
        model._checkpoint_conversion_mapping = {}
    if shape == "lfm2":  # the published name, which transformers drops
        model.config.block_ff_dim = model.config.intermediate_size
    if shape == "llama4":  # or vLLM turns it off for short contexts
        model.generation_config.attn_temperature_tuning = True
        model.generation_config._from_model_config = False
    for name, biases in model.state_dict().items():
        if name.endswith("balancing_biases"):  # as transformers sets it when it loads Zaya
            biases[-1] = -1
    if shape == "longcat" and "num_hidden_layers" in vars(model.config):
        model.config.num_hidden_layers = model.config.num_layers  # transformers counts half layers
    model.to(stored).save_pretrained(folder)
    return str(folder)


def own_class(names: Mapping[str, str], model_type: str) -> Any:
    """Return a transformers class, bypassing the Auto classes, in which vLLM registers its own."""
    return getattr(transformers, names[model_type])


def roughen(model: Any) -> Any:
    """Randomize norms and biases, whose initial values would hide an operator that ignores them."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # so that a state is still felt a block later
            tensor.copy_(torch.linspace(-7, 0, len(tensor)))
        elif tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("proj_bias")):
            tensor += torch.randn_like(tensor) * (0.05 if "correction" in name else 0.2)
    return model


def widen_router_margins(model: str | Path) -> None:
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


def edit_config(folder: Path, **changes: object) -> None:
    """Change fields of a checkpoint's ``config.json``."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompts(*lengths: int, seed: int = 0, vocab: int = VOCAB) -> list[list[int]]:
    """Return seeded prompts of token ids, one of each length."""
    generator = random.Random(seed)
    return [[generator.randrange(3, vocab) for _ in range(length)] for length in lengths]


class Reference:
    """A checkpoint loaded in transformers, by default in float32, as the oracle for an engine."""

    def __init__(self, model: str | Path, dtype: torch.dtype = torch.float32) -> None:
        (architecture,) = transformers.PretrainedConfig.get_config_dict(model)[0]["architectures"]
        self.model = (
            getattr(transformers, architecture)
            .from_pretrained(model, dtype=dtype, attn_implementation="eager")
            .eval()
        )
        self.model.generation_config.eos_token_id = None

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> Tensor:
        logits: Tensor = self.model(torch.tensor([tokens])).logits[0]
        return logits

    def greedy(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        return [self._continue(prompt, count) for prompt in prompts]

    def _continue(self, prompt: list[int], count: int) -> list[int]:
        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        return list(output[0, len(prompt) :].tolist())
