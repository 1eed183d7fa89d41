"""The platform for NVIDIA GPUs with vLLM's full wheel."""

from __future__ import annotations

from vllm.platforms.cuda import CudaPlatform

from vllm_fl.devices.cuda.platform import BaseCUDAPlatform


class NativeCUDAPlatform(BaseCUDAPlatform, CudaPlatform):
    """vLLM's own CUDA platform, plus our patches and operators."""
