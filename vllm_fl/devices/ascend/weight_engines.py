"""The weight transfer engines that vLLM's factory builds in an Ascend worker."""

from __future__ import annotations

from typing import Any

from vllm.platforms import current_platform

from vllm_fl._log import info_once
from vllm_fl.devices.ascend import chips
from vllm_fl.devices.ascend.weight_transports import HCCL, NPUMemory
from vllm_fl.weight_transfer.engine import engines
from vllm_fl.weight_transfer.errors import WeightTransferError
from vllm_fl.weight_transfer.transport.broadcasts import Broadcasts, Gloo
from vllm_fl.weight_transfer.transport.memory import SharedMemory


class _OnAscend(engines.Engine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (device := current_platform.device_type) != "npu":
            raise WeightTransferError(
                f"the weight transfer backend {self.config.backend!r} needs an Ascend NPU, and the "
                f"device is {device}; 'nccl' and 'ipc' choose the engine that fits the device"
            )


class HCCLWeightTransferEngine(engines.GlooWeightTransferEngine, _OnAscend):
    """Receives weights over HCCL, or over gloo on a chip without HCCL broadcast."""

    def _transport(self) -> type[Broadcasts]:
        if chips.current().every_collective:
            return HCCL
        info_once("this chip's HCCL has no broadcast, so new weights arrive over gloo")
        return Gloo


class NPUIPCWeightTransferEngine(engines.SharedMemoryWeightTransferEngine, _OnAscend):
    """Receives weights through NPU IPC handles, or through shared host memory."""

    transports = (NPUMemory, SharedMemory)
