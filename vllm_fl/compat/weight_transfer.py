"""vLLM's weight reloading and weight transfer APIs, which differ between releases.

Every vLLM process imports this at start-up, so each function imports what it needs.
"""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from packaging.version import Version

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.engine.core import EngineCoreProc

_DEFERRING = "online_process_loader"


def factories_with_free_names(version: Version | None) -> tuple[Any, Any]:
    """Return the engine and trainer factories, each ``None`` if it cannot register new backends."""
    if version is not None and version.release[:2] < (0, 22):
        return None, None
    try:
        factory = importlib.import_module("vllm.distributed.weight_transfer.factory")
    except ImportError:
        return None, None
    # 0.26 has a trainer factory, but with no engines and a protocol that lasted one release.
    trainers = getattr(factory, "WeightTransferTrainerFactory", None)
    return (
        factory.WeightTransferEngineFactory,
        trainers if trainers and trainers._registry else None,
    )


def updates_are_framed() -> bool:
    """Whether ``start_weight_update`` and ``finish_weight_update`` exist (vLLM 0.21 and later)."""
    from vllm.engine.protocol import EngineClient

    return hasattr(EngineClient, "start_weight_update")


def drop_stale_loaders(model: torch.nn.Module) -> None:
    """Remove the weight loaders that a layerwise reload left.

    Call it before loading outside one.
    """
    for parameter in model.parameters():
        _loading_at_once(parameter)


def start_reload(model: torch.nn.Module) -> None:
    """Begin vLLM's reload of a model's weights."""
    drop_stale_loaders(model)
    reload = _reload()
    (getattr(reload, "start_reload", None) or reload.initialize_layerwise_reload)(model)


def finish_reload(model: torch.nn.Module, model_config: ModelConfig, device: torch.device) -> None:
    """End the reload, which post-processes the new weights."""
    reload = _reload()
    if hasattr(reload, "finish_reload"):
        reload.finish_reload(model, model_config, device)
    else:
        reload.finalize_layerwise_reload(model, model_config)


def is_reloading(model: torch.nn.Module) -> bool:
    """Whether a reload is open, so that the model has no usable weights."""
    if not importlib.util.find_spec("vllm.model_executor.model_loader.reload"):  # before 0.16
        return False
    info_of = _reload("layerwise").get_layerwise_info
    by_layer = any(info_of(layer).load_numel_total is not None for layer in model.modules())
    return by_layer or _reloads_in_place(model)


def abort_reload(model: torch.nn.Module, vllm_config: VllmConfig, device: torch.device) -> set[str]:
    """Close an open reload, and return the parameters that do not get their old values back."""
    import torch
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(vllm_config), torch.no_grad(), torch.device(device):
        if _reloads_in_place(model):
            with suppress(Exception):  # vLLM objects to what is missing
                finish_reload(model, vllm_config.model_config, device)
            return required_parameters(model)
        names = [name for name, _ in model.named_parameters()]
        changed = {n for n in names if _has_loaded(model.get_submodule(n.rpartition(".")[0]))}
        _reload().finalize_layerwise_reload(model, vllm_config.model_config)
        return changed


def find_checkpoint(vllm_config: VllmConfig, path: str | None) -> None:
    """Raise what ``reload_weights`` would for a path without weights, before a reload is open."""
    from vllm.model_executor.model_loader import get_model_loader

    config = copy.copy(vllm_config.model_config)
    if path is not None:
        config.model, config.model_weights, config.revision = path, "", None
    get_model_loader(vllm_config.load_config).download_model(config)


def required_parameters(model: torch.nn.Module) -> set[str]:
    """Return the parameters that an in-place reload must fill (vLLM 0.35 and later)."""
    return set(vars(model).get("_required_params") or ())


def parameters_as_built(layer: torch.nn.Module, stand_in: torch.nn.Module) -> dict[str, Any]:
    """Return meta copies of a layer's parameters, as they were before any kernel repacked them."""
    recorded, _ = _reload("layerwise").get_layerwise_info(layer).restore_metadata
    present = dict(layer.named_parameters(recurse=False))
    to_meta, bind = _reload("meta").to_meta_tensor, _reload("sanitize").restore_layer_refs
    return {
        name: bind(_loading_at_once(to_meta(value)), stand_in)
        for name, value in (present | recorded).items()
    }


def after_update(runner: Any) -> None:
    """Let the runner drop what it derived from the old weights."""
    for name in ("on_target_weights_replaced", "reset_lora_state"):
        if hasattr(runner, name):
            getattr(runner, name)()
            return


def next_input(core: EngineCoreProc, timeout: float) -> Any:
    """Return the engine core's next client request, deferred ones first. Raises ``queue.Empty``."""
    if deferred := getattr(core, "_deferred_inputs", None):
        return deferred.popleft()
    return core.input_queue.get(timeout=timeout)


def source_metadata(source: Any) -> list[Any]:
    """Return a weight source's metadata: a method up to 0.32, a property from 0.34."""
    return list(source.metadata() if callable(source.metadata) else source.metadata)


def source_weights(source: Any) -> Iterable[tuple[str, torch.Tensor]]:
    """Return an iterable of a weight source's full tensors."""
    weights: Iterable[tuple[str, torch.Tensor]] = (
        source.iter_full() if hasattr(source, "iter_full") else source
    )
    return weights


def _loading_at_once(tensor: Any) -> Any:
    """Unwrap the loader of a layerwise reload, which drops every weight outside of a reload."""
    while getattr(getattr(tensor, "weight_loader", None), "__name__", None) == _DEFERRING:
        tensor.weight_loader = tensor.weight_loader.__wrapped__
    return tensor


def _reloads_in_place(model: torch.nn.Module) -> bool:
    return bool(vars(model).get("_direct_reload_begun"))


def _has_loaded(layer: torch.nn.Module) -> bool:
    """Whether an open reload has written to a layer.

    vLLM drops its count once the layer is full.
    """
    info = _reload("layerwise").get_layerwise_info(layer)
    if info.load_numel_total is None:
        return not getattr(layer, "_skip_layerwise_reload", False)
    return bool(info.load_numel)


def _reload(module: str = "") -> Any:
    return importlib.import_module(f"vllm.model_executor.model_loader.reload.{module}".rstrip("."))


def without_router_bias(original: Callable[[Any], Any], layer: Any) -> Any:
    """Hook that keeps the router's bias out of the experts' layerwise reload.

    The gate loads it. Rebuilt with the experts as well, it would hold uninitialized memory.
    """
    parameters, buffers = original(layer)
    parameters.pop("e_score_correction_bias", None)
    return parameters, buffers
