"""This process's patch engines: one for our set, and one for the chosen vendor's."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache

from packaging.version import Version

from patchkit import ENVIRONMENT_VARIABLES, Engine, Outcome, Patch, PatchSet, Status, get_logger
from vllm_fl import _machine, _selection, settings
from vllm_fl._errors import SetupError

_SET_NAME = "fl"
_TRAINERS_IMPORT = "vllm.distributed.weight_transfer."
_KERNEL_DECORATORS = "vllm.triton_utils"
_ENGINE_CORE = "vllm.v1.engine.core"
_LEFT_OUT = (Status.FAILED, Status.DISABLED, Status.DISPLACED)

_engines: dict[str, Engine] = {}
_environment: list[str | None] = []
_serves_a_worker = False


def engine(name: str = _SET_NAME) -> Engine:
    """Return the engine of a patch set, by default of vllm-fl's own."""
    if name not in _engines:
        _engines[name] = Engine(_patch_set(name))
    return _engines[name]


def _revert_if_environment_changed() -> None:
    """Revert the patches that were applied under other variables, unless a worker runs on them.

    A Ray worker imports vLLM, and so applies the aliases, before it gets the driver's variables.
    """
    global _environment
    environment = [os.environ.get(each) for each in (*ENVIRONMENT_VARIABLES, settings.VERSION)]
    if environment != _environment and not _serves_a_worker:
        while _engines:
            _engines.popitem()[1].revert()
        _environment = environment


def _set_names() -> list[str]:
    vendor = _selection.current().vendor
    return [_SET_NAME, *([vendor.patch_set] if vendor and vendor.patch_set else [])]


@cache
def _patch_set(name: str) -> PatchSet:
    for entry in _machine.entry_points("patchkit.sets").select(name=name):
        try:
            found = entry.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise SetupError(
                f"the patch set {name!r} ({entry.value}) is broken: {cause}"
            ) from error
        if not isinstance(found, PatchSet):
            raise SetupError(f"the patch set {name!r} ({entry.value}) is no PatchSet")
        return found
    raise SetupError(f"the patch set {name!r} is not registered: install its package with pip")


def host_version() -> Version | None:
    """Return the version of vLLM that patch ranges are compared with, or ``None`` if unknown."""
    return _host_version(os.environ.get(settings.VERSION))


@cache
def _host_version(override: str | None) -> Version | None:
    return Engine(_patch_set(_SET_NAME)).host_version  # it reads that variable


def platform_is_ours() -> bool:
    """Whether vLLM's ``current_platform`` is one of vllm-fl's."""
    from vllm.platforms import current_platform

    return getattr(type(current_platform), "fl_device", None) is not None


def apply_aliases() -> None:
    """Apply the patches that cannot wait for vLLM's general plugins.

    These are the module aliases; the trainer's patches, since a trainer never loads general
    plugins; the patches on Triton's decorators, which must precede the first kernel; and under Ray
    the engine core's, since an actor binds its methods before it loads any plugin.
    """
    ray = sys.modules.get("ray")
    is_on_ray = hasattr(ray, "is_initialized") and ray.is_initialized()  # type: ignore[union-attr]

    def is_early(patch: Patch) -> bool:
        module = patch.targets[0].module
        is_core = is_on_ray and module == _ENGINE_CORE
        return is_core or module.startswith(_TRAINERS_IMPORT) or module == _KERNEL_DECORATORS

    _revert_if_environment_changed()
    engine().apply_aliases(also=is_early)
    for name in _set_names()[1:]:
        with suppress(SetupError):  # vLLM would swallow it; the global phase raises it again
            engine(name).apply_aliases()


def apply(phase: str, role: str | None = None) -> None:
    """Apply a phase of every patch set. ``role`` names this process in ``patchkit status``."""
    global _serves_a_worker
    _revert_if_environment_changed()
    current = [engine(name) for name in _set_names()]
    _serves_a_worker |= phase == "worker"
    for each in current:
        if role is not None:
            each.role = role
        each.apply(phase)


def require(*features: str) -> None:
    """Raise ``RequiredPatchError`` if a patch that one of the features needs is not in effect."""
    for each in map(engine, _set_names()):
        for feature in features:
            each.require(feature)


def features() -> list[str]:
    """Return every feature that some patch is ``needed_for``."""
    patches = (patch for name in _set_names() for patch in _patch_set(name))
    return list(dict.fromkeys(feature for patch in patches for feature in patch.needed_for))


def left_out() -> list[Outcome]:
    """Return the outcomes of the patches that are failed, disabled or displaced."""
    reports = [each.report() for each in _engines.values()]
    return [o for report in reports for o in report if o.status in _LEFT_OUT]


def digest() -> str:
    """Return a hash of the patch plan, for vLLM's compile cache key."""
    return "+".join(engine(name).digest() for name in _set_names())


def compile_key() -> str:
    """Return a hash of the patch plan and the chosen kernels, which keys vLLM's compile cache."""
    # Only a worker chooses kernels, so the front end need not import the dispatcher for this.
    manager = getattr(sys.modules.get("vllm_fl.ops.manager"), "_current", None)
    return f"{digest()}-{manager.digest() if manager else 'none'}"


def log_summary(device: str) -> None:
    """Log one line with the number of patches in each status."""
    theirs = "".join(f"; {name}: {_engines[name].report().summary()}" for name in _set_names()[1:])
    summary = f"vllm-fl on {device}, patches: {engine().report().summary()}{theirs}"
    get_logger("vllm_fl").info(summary)
