"""NVIDIA GPUs with the full wheel: vLLM's own platform, plus our patches and operators."""

from __future__ import annotations

from vllm.platforms.cuda import CudaPlatform

from vllm_fl.devices.cuda import CUDA
from vllm_fl.platforms.base import FLPlatform


class NativeCUDAPlatform(FLPlatform, CudaPlatform):
    fl_device = CUDA()
