"""What transformers computes from models that embed, classify or rerank."""

import torch
import transformers

from support import models, sampling

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Paris",
    "The capital of France is Paris.",
    "Berlin is the capital of Germany, and its largest city.",
    "A cat sat on the mat.",
    "Rivers carry water from the hills to the sea. " * 9,
    "Bread is baked from flour, water and salt. " * 20,
]
_ENCODER = {key: value for key, value in models.BASE.items() if key != "num_key_value_heads"}
_SHAPES = {
    "bert": ("BertModel", _ENCODER),
    "bert-classifier": ("BertForSequenceClassification", _ENCODER | dict(num_labels=3)),
    "modernbert": (
        "ModernBertModel",
        _ENCODER | dict(local_attention=16, global_attn_every_n_layers=2),
    ),
    "qwen3": ("Qwen3Model", models.BASE | dict(head_dim=16)),
}


def tiny(shape, folder):
    name, settings = _SHAPES[shape]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    models.roughen(kind(kind.config_class(**settings))).save_pretrained(folder)
    return sampling.tokenizer(folder, models.VOCAB)


@torch.no_grad()
def outputs(model, inputs, dtype=torch.float32):
    """For each input, a classifier's logits or else every token's last hidden state."""
    (name,) = transformers.PretrainedConfig.get_config_dict(model)[0]["architectures"]
    network = getattr(transformers, name).from_pretrained(
        model, dtype=dtype, attn_implementation="eager"
    )
    tensors = ({key: torch.tensor([value]) for key, value in each.items()} for each in inputs)
    return [network.eval()(**each)[0][0].float() for each in tensors]
