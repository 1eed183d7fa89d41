"""Puts weights into the published layout, for the families that transformers saves in another."""

from __future__ import annotations

import re

import torch

Weights = dict[str, torch.Tensor]


def dory(weights: Weights) -> Weights:
    """Attention and the MLP are published as layers of their own."""

    def block(found: re.Match[str]) -> str:
        layer, part = int(found[1]), found[2]
        name = dict(lambda_1="attn_alpha", lambda_2="mlp_alpha").get(part, "mixer")
        return f"layers.{2 * layer + (part in ('mlp', 'lambda_2'))}.{name}"

    return {re.sub(r"layers\.(\d+)\.(\w+)", block, name): w for name, w in weights.items()}


def olmo_hybrid(weights: Weights) -> Weights:
    """transformers cuts the convolution into equal thirds, though values are wider than keys."""
    for layer in [name.removesuffix("q_conv1d.weight") for name in weights if "q_conv1d" in name]:
        names = [f"{layer}{part}_conv1d.weight" for part in "qkv"]
        widths = [len(weights[f"{layer}{part}_proj.weight"]) for part in "qkv"]
        parts = torch.cat([weights[name] for name in names]).split(widths)
        weights |= {name: part.clone() for name, part in zip(names, parts, strict=True)}
    for saved, published in (
        ("attention_layer_norm", "input_layernorm"),
        ("feedforward_layer_norm", "post_attention_layernorm"),
    ):
        weights = {name.replace(saved, published): w for name, w in weights.items()}
    return weights
