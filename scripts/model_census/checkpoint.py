"""Builds a tiny random checkpoint, and loads it as the reference."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from model_census import architectures, judge, workload
from model_census.families import Family
from model_census.layouts import Weights
from model_census.shrink import family_of, tiny_config

MOST_PARAMETERS = 20_000_000
_LEAST_EFFECT = 50 * judge.TOLERANCE


def build(architecture: str, folder: Path) -> None:
    model_class = architectures.transformers_class(architecture)
    family = family_of(model_class.config_class)
    with torch.device("meta"):
        size = model_class(tiny_config(model_class.config_class)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"the smallest model has {size:,} parameters")

    torch.manual_seed(0)
    model = model_class(tiny_config(model_class.config_class)).float()
    _randomise(model, family)
    for matrix in (each for each in model.parameters() if each.dim() > 1):
        matrix.data = matrix.data.bfloat16()  # as checkpoints are published
    model.save_pretrained(folder)
    model.float()
    _edit_config(folder, architectures=[architecture], **family.published)
    weights = folder / "model.safetensors"
    save_file(family.layout(load_file(weights)), weights, {"format": "pt"})
    loaded = reference(architecture, folder)
    _check_same_weights(model.state_dict(), loaded.state_dict())
    _check_context_matters(loaded)


def reference(architecture: str, folder: Path) -> Any:
    """transformers' model, from the same files that vLLM reads."""
    model = architectures.transformers_class(architecture).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    return model.eval()


def _edit_config(folder: Path, **changes: object) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes, indent=2), "utf-8")


@torch.no_grad()
def _randomise(model: Any, family: Family) -> None:
    """Norms start at one, and biases, sinks and some routers at zero, which would hide mistakes."""
    tensors = {t.data_ptr(): (name, t) for name, t in model.state_dict().items()}  # tied ones once
    for name, tensor in tensors.values():
        if not tensor.is_floating_point() or "inv_freq" in name:
            continue
        if "sink" in name:
            tensor.normal_(1, 1)
        elif tensor.squeeze().dim() <= 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(0, 1.25 * tensor.shape[-1] ** -0.5)
        for part, adjust in family.adjusted.items():
            if part in name:
                tensor.copy_(adjust(tensor))


def _check_same_weights(built: Weights, loaded: Weights) -> None:
    for name, tensor in built.items():
        if not torch.equal(tensor, loaded[name]):
            raise ValueError(f"transformers does not load {name} as it was saved")


def _check_context_matters(model: Any) -> None:
    """A model that looks only at its last few tokens would pass with a broken cache."""
    prompt = max(workload.PROMPTS, key=len)
    other = [*reversed(prompt[:-8]), *prompt[-8:]]
    first, second = (
        judge.log_probabilities(model, tokens, len(tokens)) for tokens in (prompt, other)
    )
    effect = (first - second).abs().max().item()
    if not effect >= _LEAST_EFFECT:
        raise ValueError(f"the context moves the log probabilities by only {effect:.1e}")
