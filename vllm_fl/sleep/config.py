"""Checks the configuration of an engine with ``--enable-sleep-mode``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_fl import _selection
from vllm_fl._log import info_once
from vllm_fl.compat.engine import is_unset
from vllm_fl.support import unsupported
from vllm_fl.support.releases import setting

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def is_available(self: Any) -> bool:
    """Replaces ``Platform.is_sleep_mode_available``."""
    return True


def check(original: Callable[[Any], None], config: VllmConfig) -> None:
    """Hook for ``VllmConfig.__post_init__``: turns off or refuses what sleep mode would break."""
    if config.model_config is not None and config.model_config.enable_sleep_mode:
        _check(config)
    original(config)


def _check(config: VllmConfig) -> None:
    from vllm.config import CUDAGraphMode
    from vllm.platforms import current_platform

    model, compilation = config.model_config, config.compilation_config
    device = current_platform.device_name
    if (backend := setting(model, "sleep_mode_backend", ">=0.25")) not in (None, "cumem"):
        advice = "Leave out --sleep-mode-backend"
        unsupported.refuse([f"the sleep mode backend {backend}"], device, advice)
    if setting(model, "enable_nccl_comm_suspend", ">=0.30"):
        advice = "Leave out --enable-nccl-comm-suspend"
        unsupported.refuse(["suspending communicators"], device, advice)
    # Memory wakes at other addresses. Graphs keep the old ones, as do vLLM's recurrent kernels.
    if _selection.current().cuda_compatible and (model.is_hybrid or model.is_attention_free):
        advice = "Leave out --enable-sleep-mode, or take vLLM's full CUDA wheel"
        unsupported.refuse(["sleep mode with recurrent layers"], device, advice)
    if current_platform.support_static_graph_mode() and not current_platform.fl_device.recaptures:
        if is_unset(compilation.cudagraph_mode):
            info_once("sleep mode moves the weights, so this engine captures no graphs")
            compilation.cudagraph_mode = CUDAGraphMode.NONE
        elif compilation.cudagraph_mode != CUDAGraphMode.NONE:
            advice = "Leave cudagraph_mode out of --compilation-config"
            unsupported.refuse(["sleep mode with graphs"], device, advice)
