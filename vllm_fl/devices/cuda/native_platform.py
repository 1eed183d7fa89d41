"""NVIDIA GPUs with the full wheel: vLLM's own platform, plus our patches and operators."""

from __future__ import annotations

from vllm.platforms.cuda import CudaPlatform

from vllm_fl.devices.cuda.base_platform import BaseCUDAPlatform


class NativeCUDAPlatform(BaseCUDAPlatform, CudaPlatform):
    pass
