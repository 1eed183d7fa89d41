"""Random LoRA adapters in PEFT's format. The oracle is transformers with one merged in."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from vllm_fl.probes.checkpoints import Reference

DENSE = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapter(
    model: str,
    folder: Path,
    seed: int,
    targets: Sequence[str] = DENSE,
    rank: int = 8,
    alpha: int = 16,
    dtype: torch.dtype = torch.float32,
) -> Reference:
    """Save a random adapter, and return the ``Reference`` with that adapter merged in."""
    reference, generator = Reference(model), torch.Generator().manual_seed(seed)
    weights: dict[str, Tensor] = {}
    for name, layer in reference.model.named_modules():
        if name.rpartition(".")[2] in targets:
            rows, columns = layer.weight.shape
            a, b = (
                torch.randn(shape, generator=generator) / 10
                for shape in [(rank, columns), (rows, rank)]
            )
            layer.weight.data += alpha / rank * b @ a
            if isinstance(layer, torch.nn.Embedding):
                parts = {"lora_embedding_A": b.T, "lora_embedding_B": a.T}
            else:
                parts = {"lora_A.weight": a, "lora_B.weight": b}
            weights |= {f"base_model.model.{name}.{k}": x.contiguous() for k, x in parts.items()}
    save(folder, weights, targets, rank, alpha)
    reference.model.to(dtype)
    return reference


def save(
    folder: Path, weights: dict[str, Tensor], targets: Sequence[str], rank: int = 8, alpha: int = 16
) -> None:
    """Write an adapter's weights and config in PEFT's format."""
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=alpha, target_modules=targets, bias="none")
    (folder / "adapter_config.json").write_text(json.dumps(config))
