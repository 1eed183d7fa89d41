"""Registers our engines in vLLM's weight transfer factories. Nothing loads before one is used."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name

from vllm_fl import _patching, _selection, _vendors
from vllm_fl._log import warning_once

# By vLLM's backend name: the engine for a device with no transport of its own, and the trainer's.
_ENGINES = {
    "nccl": "vllm_fl.weight_transfer.engine.engines:GlooWeightTransferEngine",
    "ipc": "vllm_fl.weight_transfer.engine.engines:SharedMemoryWeightTransferEngine",
}
_TRAINERS = {
    "nccl": "vllm_fl.weight_transfer.trainer.engines:CollectiveTrainerEngine",
    "ipc": "vllm_fl.weight_transfer.trainer.engines:IPCTrainerEngine",
}


def collective_engine() -> type:
    """Return this device's engine for the ``nccl`` backend."""
    return _engine("nccl")


def ipc_engine() -> type:
    """Return this device's engine for the ``ipc`` backend."""
    return _engine("ipc")


def collective_trainer() -> type:
    """Return the trainer's engine for the ``nccl`` backend."""
    from vllm_fl.weight_transfer.trainer.engines import CollectiveTrainerEngine

    return CollectiveTrainerEngine


def ipc_trainer() -> type:
    """Return the trainer's engine for the ``ipc`` backend."""
    from vllm_fl.weight_transfer.trainer.engines import IPCTrainerEngine

    return IPCTrainerEngine


@cache
def register_names() -> None:
    """Register ``gloo`` and the devices' own backends, on releases that accept new names."""
    if _selection.current().cuda_compatible:
        return
    from vllm_fl.compat import weight_transfer as compat

    names = {"gloo": (_ENGINES["nccl"], _TRAINERS["nccl"])}
    for backend, trainer in _TRAINERS.items():
        names |= {own.name: (own.engine, trainer) for own in _vendors.transports(backend)}
    try:
        factories = compat.factories_with_free_names(_patching.host_version())
        for name, paths in names.items():
            for factory, path in zip(factories, paths, strict=True):
                if factory is not None and name not in factory._registry:
                    factory.register_engine(name, *path.split(":"))
    except (AttributeError, TypeError) as error:  # vLLM refuses the name to whoever asks for it
        warning_once(f"the weight transfer backends {', '.join(names)} are missing: {error}")


def _engine(backend: str) -> type:
    vendor = _selection.current().vendor
    own = (t.engine for t in (vendor.transports if vendor else ()) if t.stands_for == backend)
    engine: type = resolve_name(next(own, _ENGINES[backend]))
    return engine
