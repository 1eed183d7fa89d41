"""Keeps vLLM's layer-by-layer reload away from a parameter that two layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def without_router_bias(original: Callable[[Any], Any], layer: Any) -> Any:
    """The gate loads it. Rebuilt with the experts as well, it would hold uninitialized memory."""
    parameters, buffers = original(layer)
    parameters.pop("e_score_correction_bias", None)
    return parameters, buffers
