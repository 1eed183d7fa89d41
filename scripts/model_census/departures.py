"""Where transformers departs from a model's publisher and vLLM does not, and how to prove it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    cause: str
    reading: Callable[[Any], None]
    """Makes transformers' model compute what vLLM does. The two must then agree."""


def _widen_the_window(model: Any) -> None:
    model.config.sliding_window += 1


def _drop_the_floor(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "time_step_limit"):
            layer.time_step_limit = (0.0, float("inf"))


def _attend_to_raw_embeddings(model: Any) -> None:
    first, raw = model.model.layers[0], []
    first.input_layernorm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs))
    first.self_attn.register_forward_pre_hook(lambda _, inputs: raw.pop())


DEPARTURES = {
    "Cohere2ForCausalLM": Difference(
        "vLLM's window is one token wider. The change came from Cohere's fork of vLLM, whose "
        "`tests/cohere/cpu/test_cohere_swa_window.py` says that the models were trained so.",
        _widen_the_window,
    ),
    "Cohere2MoeForCausalLM": Difference(
        "The window is Cohere 2's. No source speaks for this model in particular.",
        _widen_the_window,
    ),
    "DoryForCausalLM": Difference(
        "transformers normalizes the embeddings for the first attention. vLLM's `dory.py`, which "
        "is NVIDIA's, does not, and in bfloat16 their norm is not quite 1.",
        _attend_to_raw_embeddings,
    ),
    "Zamba2ForCausalLM": Difference(
        "transformers puts a floor under the time step, and `mamba2_layer.py` in Zyphra/Zamba2 "
        "has none.",
        _drop_the_floor,
    ),
}
