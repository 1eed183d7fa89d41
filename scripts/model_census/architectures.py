"""The text-generation architectures that both vLLM and transformers have."""

from __future__ import annotations

from typing import Any

import transformers
from vllm.model_executor.models import registry

_TEXT_BACKENDS = ("TransformersForCausalLM", "TransformersMoEForCausalLM")
# The two differ in case now and then: vLLM's PhiMoE is transformers' Phimoe.
_CLASS_NAMES = {name.lower(): name for name in dir(transformers)}


def names() -> list[str]:
    """With both spellings where there are two: vLLM may load them with different code."""
    routed = [
        name
        for name, (_, backend) in registry._TRANSFORMERS_SUPPORTED_MODELS.items()
        if backend in _TEXT_BACKENDS
    ]
    shared = {n for n in [*registry._TEXT_GENERATION_MODELS, *routed] if n.lower() in _CLASS_NAMES}
    return sorted(sorted(shared | {_CLASS_NAMES[name.lower()] for name in shared}), key=str.lower)


def transformers_class(architecture: str) -> Any:
    return getattr(transformers, _CLASS_NAMES[architecture.lower()])
