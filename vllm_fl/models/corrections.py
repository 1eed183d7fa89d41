"""Corrections to vLLM's models, where they compute something else than their checkpoints mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def in_the_models_dtype(original: Callable[..., Any]) -> Any:
    """Apertus: builds the xIELU activation in the model's dtype."""
    return original(dtype=torch.get_default_dtype())


def with_bias(original: Callable[..., Any], head: Any, hidden_states: Tensor) -> Any:
    """PhiMoE: adds the bias of ``lm_head`` to the logits."""
    return original(head, hidden_states, head.bias)


def scale_far_queries(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    """Ministral 3: reads the position-dependent query scale from transformers' config format."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("llama_4_scaling_beta") and not getattr(config, "llama_4_scaling", None):
        start = "original_max_position_embeddings"
        config.llama_4_scaling = {"beta": rope["llama_4_scaling_beta"], start: rope[start]}
    original(self, config, *args, **kwargs)


def embed_for_each_layer(
    original: Callable[..., Any], self: Any, input_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    """Gemma 3n: passes the per-layer embeddings in a text-only model."""
    if input_ids is not None and kwargs.get("per_layer_inputs") is None:
        found = self.model.get_per_layer_input_embeddings(input_ids)
        kwargs["per_layer_inputs"] = found.unflatten(-1, (self.config.num_hidden_layers, -1))
    return original(self, input_ids, *args, **kwargs)


def load_routers_bias(
    original: Callable[..., Iterator[str]], self: Any, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[str]:
    """Laguna: loads the router's bias, which the checkpoint keeps among the experts."""
    loaded = []

    def others() -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            if name == "e_score_correction_bias" and getattr(self.router, name, None) is not None:
                self.router.e_score_correction_bias.data.copy_(weight)
                loaded.append(f"router.{name}")
            else:
                yield name, weight

    yield from original(self, others())
    yield from loaded


def spare_router(original: Callable[..., Any], linear: Any, *args: Any, **kwargs: Any) -> Any:
    """PhiMoE on the Transformers backend: keeps the router from becoming a vLLM linear layer."""
    is_router = type(linear).__name__ == "PhimoeTopKRouter"
    return linear if is_router else original(linear, *args, **kwargs)


def widen_window(
    original: Callable[..., Any], *args: Any, per_layer_sliding_window: int | None, **kwargs: Any
) -> Any:
    """MiMo and Cohere 2: widens the sliding window by the query's own token."""
    window = per_layer_sliding_window and per_layer_sliding_window + 1
    return original(*args, per_layer_sliding_window=window, **kwargs)


def register_spellings() -> None:
    """Register the architecture names that transformers saves and vLLM lacks."""
    from vllm import ModelRegistry

    known = ModelRegistry.get_supported_archs()
    if "MiniCPM5MoEForCausalLM" in known and "MiniCPM5MoeForCausalLM" not in known:
        entry = ModelRegistry.models["MiniCPM5MoEForCausalLM"]
        ModelRegistry.register_model(
            "MiniCPM5MoeForCausalLM", f"{entry.module_name}:{entry.class_name}"
        )
