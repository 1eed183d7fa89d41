"""Tiny random checkpoints, and what transformers generates from any checkpoint."""

import json
import random
from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download, list_repo_files
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
VOCAB = 512

# Weights this large make every token depend on its whole context.
BASE = dict(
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
SHAPES = {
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
}


@cache
def published(name):
    """A model of the Hub, as a folder. A mirror may give two commits for main, so one is held."""
    folder = Path(hf_hub_download(name, "config.json")).parent
    for file in list_repo_files(name):
        if file.endswith((".json", ".txt")) or file == "model.safetensors":
            hf_hub_download(name, file, revision=folder.name)
    return str(folder)


def tiny(shape, folder, seed=0, **overrides):
    model_type, settings = SHAPES[shape]
    config = own_class(CONFIG_MAPPING_NAMES, model_type)(**(settings | overrides))
    torch.manual_seed(seed)
    model = roughen(own_class(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, model_type)(config).float())
    if shape.startswith(
        ("gemma", "lfm2")
    ):  # its embeddings are tied, and it would only echo its last token
        model.get_input_embeddings().weight.data *= 0.1
    if shape == "lfm2":  # the published name, which transformers drops
        model.config.block_ff_dim = model.config.intermediate_size
    if shape == "llama4":  # or vLLM turns it off for short contexts
        model.generation_config.attn_temperature_tuning = True
        model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    return str(folder)


def own_class(names, model_type):
    """Not through the Auto classes, in which vLLM registers configurations of its own."""
    return getattr(transformers, names[model_type])


def roughen(model):
    """Norms and biases start at values that would hide an operator which ignores them."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # so that a state is still felt a block later
            tensor.copy_(torch.linspace(-7, 0, len(tensor)))
        elif tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("proj_bias")):
            tensor += torch.randn_like(tensor) * (0.05 if "correction" in name else 0.2)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_internlm2(folder):
    """Rewrite a tiny Llama as the InternLM2 that computes the same."""
    weights = load_file(folder / "model.safetensors")
    groups, hidden = BASE["num_key_value_heads"], BASE["hidden_size"]
    for layer in range(BASE["num_hidden_layers"]):
        parts = [weights.pop(f"model.layers.{layer}.self_attn.{x}_proj.weight") for x in "qkv"]
        fused = torch.cat([part.view(groups, -1, hidden) for part in parts], dim=1)
        weights[f"model.layers.{layer}.attention.wqkv.weight"] = fused.flatten(0, 1)
    for old, new in {
        "embed_tokens": "tok_embeddings",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "lm_head": "output",
    }.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, architectures=["InternLM2ForCausalLM"], bias=False)


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


class Reference:
    """transformers, by default in float32."""

    def __init__(self, model, dtype=torch.float32):
        (architecture,) = transformers.PretrainedConfig.get_config_dict(model)[0]["architectures"]
        self.model = (
            getattr(transformers, architecture)
            .from_pretrained(model, dtype=dtype, attn_implementation="eager")
            .eval()
        )
        self.model.generation_config.eos_token_id = None

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def greedy(self, prompts, count):
        return [self._continue(prompt, count) for prompt in prompts]

    def _continue(self, prompt, count):
        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        return output[0, len(prompt) :].tolist()
