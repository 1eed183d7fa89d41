"""Start-up checks that refuse, by name, what a model needs and the device lacks."""

from __future__ import annotations

import ast
import linecache
import re
import traceback
from collections import defaultdict
from types import FrameType
from typing import TYPE_CHECKING

import torch
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from patchkit import RequiredPatchError
from vllm_fl import _patching
from vllm_fl._errors import SetupError, UnsupportedFeatureError
from vllm_fl.layers.mamba.backend import MambaBackend
from vllm_fl.support import error_reporting, unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_COMPILED = re.compile(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'")
_FOR_ONE_VENDOR = re.compile(r"vllm\.models\.(\w+)\.(nvidia\b|model$)")
_OF_A_CHECK = (AssertionError, ImportError, NotImplementedError, ValueError)


def check_backends(vllm_config: VllmConfig) -> None:
    """Refuse a model with an attention backend of its own, whose kernels no warm-up run reaches."""
    paths = (current_platform.attention_backend, current_platform.latent_attention_backend)
    if not paths[0]:  # a platform that chooses in another way
        return
    ours = (MambaBackend, *map(resolve_obj_by_qualname, filter(None, paths)))
    layers = vllm_config.compilation_config.static_forward_context.values()
    foreign = [
        f"the layer {type(layer).__name__}, with the attention backend {backend.__name__}"
        for layer in layers
        if hasattr(layer, "get_attn_backend")
        and not issubclass(backend := layer.get_attn_backend(), ours)
    ]
    unsupported.refuse(foreign, current_platform.device_name)


def explain(error: Exception, lacks_kernels: bool) -> Exception | None:
    """Return a clearer error for a failed start, naming a missing kernel or missing patches."""
    if any(isinstance(each, RequiredPatchError) for each in (error, error_reporting.find(error))):
        return None
    refusal = error_reporting.find(error) or (_missing_kernel(error) if lacks_kernels else None)
    states = defaultdict(list)
    for outcome in _patching.left_out():
        states[f"{outcome.status}: {outcome.reason}"].append(outcome.id)
    if not states:
        return None if error_reporting.find(error) else refusal
    patches = "; ".join(f"{', '.join(ids)} ({state})" for state, ids in states.items())
    cause = str(refusal or f"{type(error).__name__}: {error}").partition("\n")[0]
    return SetupError(
        f"vllm-fl could not start, perhaps because these patches are not in effect: {patches}. "
        f"The error was: {cause}"
    )


def _missing_kernel(error: Exception) -> UnsupportedFeatureError | None:
    """Return a refusal that names the missing kernel and its layer, if that caused the error."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if kernel := _kernel_behind(error, frames):
        holders = (frame.f_locals.get("self") for frame, _ in reversed(frames))
        layer = next((each for each in holders if isinstance(each, torch.nn.Module)), None)
        user = f"the layer {type(layer).__name__}" if layer is not None else _caller(frames)
        return unsupported.refusal([f"{user}, which needs {kernel}"], current_platform.device_name)
    models = [found[1] for frame, _ in frames if (found := _FOR_ONE_VENDOR.match(_module(frame)))]
    is_loading = any(frame.f_code.co_name == "load_weights" for frame, _ in frames)
    if models and not is_loading and isinstance(error, _OF_A_CHECK):
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".: ")
        model = f"the model {models[0]}, which vLLM has written for its NVIDIA kernels ({cause})"
        return unsupported.refusal([model], current_platform.device_name)
    return None


def _kernel_behind(error: Exception, frames: list[tuple[FrameType, int]]) -> str | None:
    if isinstance(error, AttributeError) and (found := _COMPILED.match(str(error))):
        return f"vLLM's compiled kernel {found[1]}.{found[2]}"
    for frame, _ in frames:  # Triton is there, but has no device
        if _module(frame) == "triton.runtime.jit" and frame.f_code.co_name == "run":
            return f"the Triton kernel {frame.f_locals['self'].__name__}"
    frame, line = frames[-1]
    if str(error) == "'function' object is not subscriptable":  # vLLM's stand-in for triton.jit
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Subscript(value=kernel) as launch) if launch.lineno == line:
                    return f"the Triton kernel {ast.unparse(kernel)}"
    if re.search(r"Triton\w*Placeholder|module 'triton[\w.]*' has no attribute", str(error)):
        return f"Triton, in {_caller(frames)}"
    return None


def _caller(frames: list[tuple[FrameType, int]]) -> str:
    frame = next(f for f, _ in reversed(frames) if not _module(f).startswith(("triton", "torch")))
    return f"{_module(frame)}.{frame.f_code.co_name}"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
