"""The supported vLLM releases, and questions about the installed one. Imports no vLLM."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_fl import _machine, _patching, settings
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once

if TYPE_CHECKING:
    from vllm.config import VllmConfig

OLDEST = (0, 13)
NEWEST = (0, 36)
SUPPORTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
FIRST_UNKNOWN = f"{NEWEST[0]}.{NEWEST[1] + 1}"


def require_supported(version: Version | None) -> None:
    """Raise ``SetupError`` for a release that is too old, and warn about one that is too new."""
    if version is not None and version.release[:2] < OLDEST:
        raise SetupError(f"vllm-fl supports vLLM {SUPPORTED}, and this is vLLM {version}.")
    if version is not None and version.release[:2] > NEWEST:
        warning_once(
            f"vllm-fl supports vLLM {SUPPORTED}, and vLLM {version} is newer: a patch whose target "
            "has changed is left out, and what needs it is refused. `patchkit verify` tests them"
        )


def is_in(releases: str) -> bool:
    """Whether the installed vLLM is in a PEP 440 range. An unknown version counts as the newest."""
    version = _patching.host_version()
    return SpecifierSet(releases).contains(version.base_version if version else FIRST_UNKNOWN)


def start_unknown(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Hook for ``EngineCore.__init__`` on a newer vLLM: a failure names the supported releases."""
    try:
        original(*args, **kwargs)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise SetupError(
            f"vllm-fl supports vLLM {SUPPORTED}, and could not start on vLLM "
            f"{_patching.host_version()} ({cause})."
        ) from error


def has_v1_runner() -> bool:
    """Whether this release still has Model Runner V1."""
    folder = _machine.package_folder("vllm")
    return folder is not None and (folder / "v1" / "worker" / "gpu_model_runner.py").exists()


def prefer_v1_runner() -> None:
    """Choose Model Runner V1 where a release has both. It launches almost no Triton kernels."""
    if has_v1_runner():
        settings.V1_RUNNER.apply()


def setting(config: object, path: str, releases: str = "") -> object:
    """Read a dotted config field, or return ``None`` on a release outside ``releases``.

    It raises if a release in that range lacks the field. ``getattr`` with a default would lift a
    refusal on the day that vLLM renames the field.
    """
    for name in path.split("."):
        if config is None:
            break
        if not hasattr(config, name) and is_in(releases):
            raise SetupError(
                f"vllm-fl cannot tell whether a feature that it refuses is on: vLLM "
                f"{_patching.host_version()} has no {type(config).__name__}.{name}. "
                f"Take one of vLLM {SUPPORTED}, or a newer vllm-fl."
            )
        config = getattr(config, name, None)
    return config


def is_v1_pipeline(vllm_config: VllmConfig) -> bool:
    """Whether the engine uses pipeline parallelism with Model Runner V1."""
    return vllm_config.parallel_config.pipeline_parallel_size > 1 and has_v1_runner()
