"""The names under which vLLM's factories find our engines. Nothing loads before one is used."""

from __future__ import annotations

from functools import cache

from vllm_fl import _patching, _selection
from vllm_fl._log import warning_once

_ENGINES = "vllm_fl.weight_transfer.engine.engines"
_TRAINERS = "vllm_fl.weight_transfer.trainer.engines"

_OWN_NAMES = {
    "gloo": ("GlooWeightTransferEngine", "CollectiveTrainerEngine"),
    "hccl": ("HCCLWeightTransferEngine", "CollectiveTrainerEngine"),
    "npu_ipc": ("NPUIPCWeightTransferEngine", "IPCTrainerEngine"),
}


def collective_engine() -> type:
    from vllm_fl.weight_transfer.engine import engines

    return engines.HCCLWeightTransferEngine if _on_ascend() else engines.GlooWeightTransferEngine


def ipc_engine() -> type:
    from vllm_fl.weight_transfer.engine import engines

    if _on_ascend():
        return engines.NPUIPCWeightTransferEngine
    return engines.SharedMemoryWeightTransferEngine


def collective_trainer() -> type:
    from vllm_fl.weight_transfer.trainer.engines import CollectiveTrainerEngine

    return CollectiveTrainerEngine


def ipc_trainer() -> type:
    from vllm_fl.weight_transfer.trainer.engines import IPCTrainerEngine

    return IPCTrainerEngine


@cache
def register_names() -> None:
    if _selection.current().device == "cuda":
        return
    from vllm_fl.compat import weight_transfer as compat

    try:
        engines, trainers = compat.factories_with_free_names(_patching.host_version())
        for name, (engine, trainer) in _OWN_NAMES.items():
            for factory, *path in ((engines, _ENGINES, engine), (trainers, _TRAINERS, trainer)):
                if factory is not None and name not in factory._registry:
                    factory.register_engine(name, *path)
    except (AttributeError, TypeError) as error:  # vLLM refuses the name to whoever asks for it
        warning_once(f"the weight transfer backends {', '.join(_OWN_NAMES)} are missing: {error}")


def _on_ascend() -> bool:
    return _selection.current().device == "ascend"
