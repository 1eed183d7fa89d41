"""Published checkpoints, beside the probes' tiny random ones."""

from functools import cache
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, list_repo_files
from safetensors.torch import load_file, save_file

from vllm_fl.probes.checkpoints import (
    BASE,
    DEEPSEEK,
    EXPERTS,
    GEMMA,
    LINEAR,
    SHAPES,
    VOCAB,
    Reference,
    edit_config,
    own_class,
    random_prompts,
    roughen,
    tiny,
    widen_router_margins,
)

__all__ = [
    "DEEPSEEK",
    "EXPERTS",
    "GEMMA",
    "LINEAR",
    "SHAPES",
    "VOCAB",
    "Reference",
    "own_class",
    "random_prompts",
    "roughen",
    "tiny",
    "widen_router_margins",
]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


@cache
def published(name):
    """A model of the Hub, as a folder. A mirror may give two commits for main, so one is held."""
    folder = Path(hf_hub_download(name, "config.json")).parent
    for file in list_repo_files(name):
        if file.endswith((".json", ".txt")) or file == "model.safetensors":
            hf_hub_download(name, file, revision=folder.name)
    return str(folder)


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
