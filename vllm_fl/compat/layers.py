"""What vLLM's layers have only in some releases."""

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


def batch_invariant() -> bool:
    """Whether ``VLLM_BATCH_INVARIANT`` is on, as vLLM reads it."""
    try:
        from vllm.model_executor.layers.batch_invariant import vllm_is_batch_invariant
    except ImportError:
        from vllm import envs

        return bool(envs.VLLM_BATCH_INVARIANT)
    return bool(vllm_is_batch_invariant())
