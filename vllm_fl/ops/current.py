"""The worker's ``OpManager``, for the layers and routers that vLLM builds."""

from __future__ import annotations

from typing import Any

import torch

from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.manager import OpManager
from vllm_fl.ops.operation import Operation

manager: OpManager | None = None


def get() -> OpManager:
    global manager
    if manager is None:  # a layer or router used outside a worker
        from vllm.platforms import current_platform

        device = current_platform.fl_device
        manager = OpManager(device, torch.device(device.type))
    return manager


def resolve(op: str, dtype: torch.dtype, **shape: Any) -> Operation:
    return get().resolve(Spec.of(op, dtype, **shape))
