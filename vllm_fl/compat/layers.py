"""Subclasses of vLLM's norms that only some releases have."""

from __future__ import annotations

from typing import Any


def sharded_norms() -> dict[str, Any]:
    """Those of vLLM's Transformers backend, by the name of the norm that they extend."""
    try:
        from vllm.model_executor.models.transformers.fusers.rms_norm import (
            TPAwareGemmaRMSNorm,
            TPAwareRMSNorm,
        )
    except ImportError:
        return {}
    return {"RMSNorm": TPAwareRMSNorm, "GemmaRMSNorm": TPAwareGemmaRMSNorm}
