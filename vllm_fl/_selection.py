"""Whether we drive vLLM, and on which device."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points

from patchkit import env_list, get_logger
from vllm_fl import _machine

_PLATFORM_CLASSES = {
    "ascend": "vllm_fl.devices.ascend.platform.NPUPlatform",
    "cpu": "vllm_fl.devices.cpu.platform.CPUPlatform",
    "cuda": "vllm_fl.devices.cuda.platform.CUDAPlatform",
}
_NATIVE_CUDA_CLASS = "vllm_fl.devices.cuda.native_platform.NativeCUDAPlatform"
_REFUSED_CLASS = "vllm_fl.platforms.refused.RefusedPlatform"
_CHOICES = ("auto", "ascend", "cuda", "cpu", "off")
_OUR_NAME = "fl"
_HIDDEN = (
    "CUDA_VISIBLE_DEVICES hides this machine's GPUs; "
    "for a Ray driver whose workers have them, set VLLM_FL_PLATFORM=cuda"
)


@dataclass(frozen=True)
class Selection:
    device: str | None
    """``ascend``, ``cuda`` or ``cpu``; ``None`` where we stand aside or refuse to start."""

    reason: str
    refused: bool = False

    @property
    def platform_class(self) -> str | None:
        # vLLM swallows what register() raises, so a refusal is a platform that raises later.
        if self.refused:
            return _REFUSED_CLASS
        if self.keeps_vllm_kernels:
            return _NATIVE_CUDA_CLASS
        return None if self.device is None else _PLATFORM_CLASSES[self.device]

    @property
    def keeps_vllm_kernels(self) -> bool:
        return self.device == "cuda" and _machine.vllm_has_kernels()


_decided: Selection | None = None
_deciding = False


def current() -> Selection:
    """What ``register()`` decided in this process, or else a forecast that imports nothing."""
    return _decided or _select(rival=lambda: None, stock=_likely_stock_platform)


def decide() -> Selection:
    """Ask the other plugins and vLLM's own probes, then choose."""
    global _decided, _deciding
    if _deciding:
        return Selection(None, "another platform plugin is being asked")
    _deciding = True
    try:
        selection = _select(rival=_active_rival, stock=_stock_platform)
    finally:
        _deciding = False
    if lack := _lack(selection.device):
        selection = Selection(None, f"{selection.reason}, but {lack}", refused=True)
    if selection != _decided and selection.device is None and not selection.refused:
        log = get_logger("vllm_fl")
        say = log.warning if _requested() not in ("auto", "off") else log.debug
        say(f"vllm-fl stands aside and patches nothing: {selection.reason}")
    if selection != _decided and selection.reason == _HIDDEN:
        get_logger("vllm_fl").warning(f"vllm-fl runs on the CPU: {_HIDDEN}")
    _decided = selection
    return selection


def _select(rival: Callable[[], str | None], stock: Callable[[], str | None]) -> Selection:
    requested = _requested()
    plugins = _allowed_plugins()
    if requested == "off":
        return Selection(None, "VLLM_FL_PLATFORM is off")
    if plugins is not None and _OUR_NAME not in plugins:
        return Selection(None, "VLLM_PLUGINS does not list fl")
    if other := rival():
        return Selection(
            None,
            f"the platform plugin {other!r} is active, and vLLM allows only one; "
            "VLLM_FL_PLATFORM cannot override that, but VLLM_PLUGINS=fl does",
        )
    if requested not in _CHOICES:
        reason = f"VLLM_FL_PLATFORM={requested!r} is none of {', '.join(_CHOICES)}"
        return Selection(None, reason, refused=True)
    if requested != "auto":
        return Selection(requested, f"VLLM_FL_PLATFORM is {requested}")
    if plugins is None and (name := stock()):
        return Selection(
            None,
            f"vLLM's own {name} platform drives this machine; "
            "set VLLM_FL_PLATFORM or VLLM_PLUGINS=fl to use ours",
        )
    if _machine.has_npu():
        return Selection("ascend", "an Ascend NPU is present")
    if _gpus_are_hidden():
        return Selection("cpu", _HIDDEN)
    if _machine.has_nvidia_gpu():
        return Selection("cuda", "an NVIDIA GPU is present")
    return Selection("cpu", "no accelerator is present")


def _lack(device: str | None) -> str | None:
    if device == "cuda" and not _machine.has_nvidia_gpu():
        return "this machine has no NVIDIA GPU"
    if device == "ascend" and _machine.package_folder("torch_npu") is None:
        return "torch_npu is not installed"
    return None


def _requested() -> str:
    return ",".join(env_list("VLLM_FL_PLATFORM")).lower() or "auto"


def _allowed_plugins() -> list[str] | None:
    # Split exactly as vLLM splits it: we must agree with vLLM on who gets loaded.
    value = os.environ.get("VLLM_PLUGINS")
    return None if value is None else value.split(",")


def _active_rival() -> str | None:
    allowed = _allowed_plugins()
    for name, load in _other_platform_plugins():
        if (allowed is None or name in allowed) and _claims_machine(load):
            return name
    return None


@cache
def _other_platform_plugins() -> list[tuple[str, Callable[[], Callable[[], object]]]]:
    found = entry_points(group="vllm.platform_plugins")
    return [(entry.name, entry.load) for entry in found if entry.module != __package__]


def _claims_machine(load: Callable[[], Callable[[], object]]) -> bool:
    try:
        return load()() is not None
    except Exception:  # vLLM also counts a plugin that raises as inactive
        return False


def _stock_platform() -> str | None:
    if "vllm.platforms" not in sys.modules:
        return _likely_stock_platform()
    return _probe_stock_platform()


def _probe_stock_platform() -> str | None:
    from vllm.platforms import builtin_platform_plugins as probes

    for name in probes:
        # vLLM claims any NVIDIA GPU, and then cannot import its platform without its kernels.
        works = name != "cuda" or _machine.vllm_has_kernels()
        if works and _claims_machine(partial(probes.__getitem__, name)):
            return str(name)
    return None


def _likely_stock_platform() -> str | None:
    # vLLM asks the driver, so it claims hidden GPUs too.
    return "cuda" if _machine.has_nvidia_gpu() and _machine.vllm_has_kernels() else None


def _gpus_are_hidden() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    return _machine.has_nvidia_gpu() and (not visible or visible.startswith("-"))
