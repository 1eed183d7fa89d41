"""What both CUDA platforms share: the card, and ``CUDA_VISIBLE_DEVICES`` with UUIDs in it."""

from __future__ import annotations

from vllm.platforms.interface import Platform

from vllm_fl.devices.cuda import device as cuda
from vllm_fl.platforms.base import FLPlatform


class BaseCUDAPlatform(FLPlatform):
    fl_device = cuda.CUDA()

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        return cuda.physical_id(device_id)

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        if hasattr(Platform, "device_control_id_to_physical_device_id"):
            return int(super().device_id_to_physical_device_id(device_id))
        return cuda.card(device_id).id  # before 0.24, vLLM reads only numbers there
