"""Tiny checkpoints for speculative decoding.

A random head would never be right. So the model has one layer, and its head is that layer again,
fed with the token alone. A head does not see a request's first token, so it is often right but
not always, and transformers can say what it drafts.
"""

from __future__ import annotations

import string
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from torch import Tensor

from vllm_fl.probes.checkpoints import tiny

DRAFTS = 3
PIECES = ["<pad>", "<s>", "</s>", "Ġ", *string.ascii_lowercase, "0", "1"]
NGRAM = dict(
    method="ngram", num_speculative_tokens=DRAFTS, prompt_lookup_min=1, prompt_lookup_max=3
)


def target(shape: str, folder: str | Path, **settings: Any) -> str:
    """Save a one-layer target model with a tokenizer, and return its folder.

    Its embeddings have a root mean square of 1, so that a norm of ones leaves them alone.
    """
    folder = Path(folder)
    tiny(shape, folder, vocab_size=len(PIECES), num_hidden_layers=1, **settings)
    weights = load_file(folder / "model.safetensors")
    table = weights["model.embed_tokens.weight"].normal_()
    table /= table.square().mean(dim=1, keepdim=True).sqrt()
    for name in ("model.norm.weight", "model.layers.0.input_layernorm.weight"):
        weights[name].fill_(1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(BPE({piece: number for number, piece in enumerate(PIECES)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    return str(folder)


def token_alone(weights: dict[str, Tensor]) -> Tensor:
    """Return the ``fc`` weight that makes a head read the embedding and ignore the hidden state."""
    size = weights["model.embed_tokens.weight"].shape[1]
    return torch.eye(size, 2 * size)


def eagle(model: str, folder: str | Path) -> dict[str, Any]:
    """Save an EAGLE head for a Llama, and return the ``speculative_config``."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    weights = load_file(Path(model, "model.safetensors"))
    head = {
        name.removeprefix("model."): tensor
        for name, tensor in weights.items()
        if ".layers." in name and "input_layernorm" not in name
    }
    save_file(head | {"fc.weight": token_alone(weights)}, folder / "model.safetensors")
    (folder / "config.json").write_text(Path(model, "config.json").read_text())
    return dict(method="eagle", model=str(folder), num_speculative_tokens=DRAFTS)
