"""Platform selection: whether vllm-fl drives vLLM, and on which device."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from patchkit import env_list, get_logger
from vllm_fl import _machine, _predecessor, _vendors, settings
from vllm_fl.device import Vendor

_REFUSED_CLASS = "vllm_fl.platforms.base.RefusedPlatform"
_OUR_NAME = "fl"


@dataclass(frozen=True)
class Selection:
    """The result of platform selection, with its reason."""

    vendor: Vendor | None
    """``None`` if vllm-fl stays inactive or refuses to start."""

    reason: str
    refused: bool = False
    second_best: bool = False
    """A better device is here, but hidden."""

    @property
    def device(self) -> str | None:
        return self.vendor.name if self.vendor else None

    @property
    def platform_class(self) -> str | None:
        # vLLM swallows what register() raises, so a refusal is a platform that raises later.
        if self.refused:
            return _REFUSED_CLASS
        return self.vendor.platform() if self.vendor else None

    @property
    def keeps_vllm_kernels(self) -> bool:
        return self.vendor is not None and self.vendor.has_vllm_kernels()

    @property
    def cuda_compatible(self) -> bool:
        return self.vendor is not None and self.vendor.cuda_compatible


_decided: Selection | None = None
_deciding = False


def current() -> Selection:
    """Return what ``register()`` decided in this process, or else a prediction without imports."""
    return _decided or _select(rival=lambda: None, stock=_likely_stock_platform)


def decide() -> Selection:
    """Select the platform, after asking the other plugins and vLLM's own platform probes."""
    global _decided, _deciding
    if _deciding:
        return Selection(None, "another platform plugin is being asked")
    _deciding = True
    try:
        selection = _select(rival=_active_rival, stock=_stock_platform)
    finally:
        _deciding = False
    if selection.vendor and (lack := _lack(selection.vendor)):
        selection = Selection(None, f"{selection.reason}, but {lack}", refused=True)
    if selection != _decided:
        _announce(selection)
    _decided = selection
    return selection


def _announce(selection: Selection) -> None:
    log = get_logger("vllm_fl")
    # Each process that vLLM starts comes here again, with the same environment.
    is_first = multiprocessing.current_process().name == "MainProcess"
    if selection.vendor is None and not selection.refused:
        message = f"vllm-fl stays inactive and patches nothing: {selection.reason}"
        if is_first and _requested() != "off" and (names := _predecessor.kernel_requests()):
            log.warning(f"{message}. Until then, nothing reads {' or '.join(names)}")
        else:
            (log.debug if _requested() in ("auto", "off") else log.warning)(message)
    elif is_first:
        for sentence in _predecessor.unread_variables():
            log.warning(sentence)
    if is_first and (found := _predecessor.collision()):
        log.warning(f"{found.problem}: {found.remedy}")
    if selection.second_best:
        log.warning(f"vllm-fl runs on {selection.device}: {selection.reason}")


def _select(rival: Callable[[], str | None], stock: Callable[[], str | None]) -> Selection:
    requested = _requested()
    plugins = _allowed_plugins()
    if requested == "off":
        return Selection(None, f"{settings.PLATFORM} is off")
    if plugins is not None and _OUR_NAME not in plugins:
        return Selection(None, "VLLM_PLUGINS does not list fl")
    if other := rival():
        return Selection(
            None,
            f"the platform plugin {other!r} is active, and vLLM allows only one; "
            f"{settings.PLATFORM} cannot override that, but VLLM_PLUGINS=fl does",
        )
    if requested != "auto":
        return _by_name(requested)
    if plugins is None and (name := stock()):
        return Selection(
            None,
            f"vLLM's own {name} platform drives this machine; "
            f"set {settings.PLATFORM} or VLLM_PLUGINS=fl to use ours",
        )
    return _best_present()


def _by_name(name: str) -> Selection:
    if vendor := _vendors.working().get(name):
        return Selection(vendor, f"{settings.PLATFORM} is {name}")
    if fault := _vendors.broken().get(name):
        return Selection(None, f"{settings.PLATFORM} is {name}, but {fault}", refused=True)
    choices = ", ".join(["auto", *_vendors.working(), "off"])
    return Selection(None, f"{settings.PLATFORM}={name!r} is none of {choices}", refused=True)


def _best_present() -> Selection:
    hidden = None
    for vendor in _vendors.working().values():
        if warning := _vendors.ask(vendor, lambda v: v.hidden()):
            hidden = hidden or warning
        elif reason := _vendors.ask(vendor, lambda v: v.present()):
            return Selection(vendor, hidden or reason, second_best=bool(hidden))
    reason = f"no device is registered in {_vendors.GROUP}: install vllm-fl again"
    return Selection(None, reason, refused=True)


def _lack(vendor: Vendor) -> str | None:
    lack = _vendors.ask(vendor, lambda v: v.lack())
    _vendors.ask(vendor, lambda v: v.platform())  # later, vLLM would swallow the error
    return _vendors.broken().get(vendor.name, lack)


def _requested() -> str:
    return ",".join(env_list(settings.PLATFORM)).lower() or "auto"


def _allowed_plugins() -> list[str] | None:
    # Split exactly as vLLM splits it: we must agree with vLLM on who gets loaded.
    value = os.environ.get("VLLM_PLUGINS")
    return None if value is None else value.split(",")


def _active_rival() -> str | None:
    allowed = _allowed_plugins()
    for entry in _machine.entry_points("vllm.platform_plugins"):
        loaded = entry.module != __package__ and (allowed is None or entry.name in allowed)
        if loaded and _claims_machine(entry.load):
            return entry.name
    return None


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

    # Skip vLLM's platforms that lack their kernels: it would pick one, and fail to import it.
    crippled = {
        vendor.stock_platform
        for vendor in _vendors.working().values()
        if not _vendors.ask(vendor, lambda v: v.has_vllm_kernels())
    }
    for name in probes:
        if name not in crippled and _claims_machine(partial(probes.__getitem__, name)):
            return str(name)
    return None


def _likely_stock_platform() -> str | None:
    for vendor in _vendors.working().values():
        # vLLM asks the driver, so it claims hidden devices too.
        if vendor.stock_platform and _vendors.ask(
            vendor, lambda v: v.present() and v.has_vllm_kernels()
        ):
            return vendor.stock_platform
    return None
