"""This process's one patch engine."""

from __future__ import annotations

import os
from functools import cache
from importlib.metadata import entry_points

from packaging.version import Version

from patchkit import ENVIRONMENT_VARIABLES, Engine, PatchSet, get_logger
from vllm_fl._errors import SetupError

_SET_NAME = "fl"
_TRAINERS_IMPORT = "vllm.distributed.weight_transfer."

_engine: Engine | None = None
_engine_environment: list[str | None] = []
_serves_a_worker = False


def engine() -> Engine:
    return _engine or _up_to_date_engine()


def _up_to_date_engine() -> Engine:
    """A Ray worker imports vLLM, and so lands the aliases, before it gets the driver's variables.

    What landed under other variables is therefore taken back, unless a worker runs on it.
    """
    global _engine, _engine_environment
    environment = [os.environ.get(name) for name in (*ENVIRONMENT_VARIABLES, "VLLM_VERSION")]
    if _engine is None or (environment != _engine_environment and not _serves_a_worker):
        if _engine is not None:
            _engine.revert()
        _engine, _engine_environment = Engine(_patch_set()), environment
    return _engine


@cache
def _patch_set() -> PatchSet:
    for entry in entry_points(group="patchkit.sets", name=_SET_NAME):
        patch_set: PatchSet = entry.load()
        return patch_set
    raise SetupError("vllm-fl's patch set is not registered: install the package with pip")


def host_version() -> Version | None:
    return _up_to_date_engine().host_version


def platform_is_ours() -> bool:
    from vllm.platforms import current_platform

    return getattr(type(current_platform), "fl_device", None) is not None


def apply_aliases() -> None:
    """With them go the patches that a trainer meets, since it never loads vLLM's general plugins.

    Their modules cannot be imported without the platform, so they only start to wait here.
    """
    engine().apply_aliases(also=lambda patch: patch.targets[0].module.startswith(_TRAINERS_IMPORT))


def apply(phase: str, role: str | None = None) -> None:
    global _serves_a_worker
    current = _up_to_date_engine()
    _serves_a_worker |= phase == "worker"
    if role is not None:
        current.role = role
    current.apply(phase)


def log_summary(device: str) -> None:
    get_logger("vllm_fl").info(f"vllm-fl on {device}, patches: {engine().report().summary()}")
