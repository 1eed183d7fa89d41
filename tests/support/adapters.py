"""Random LoRA adapters in PEFT's format. The oracle is transformers with one merged in."""

import json

import torch
from safetensors.torch import save_file

from support import models

DENSE = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapter(model, folder, seed, targets=DENSE, rank=8, alpha=16, dtype=torch.float32):
    """Saves one, and gives the ``Reference`` that computes what the model should with it."""
    reference, generator, weights = models.Reference(model), torch.Generator().manual_seed(seed), {}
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


def save(folder, weights, targets, rank=8, alpha=16):
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=alpha, target_modules=targets, bias="none")
    (folder / "adapter_config.json").write_text(json.dumps(config))
