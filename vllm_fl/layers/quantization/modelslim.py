"""ModelSlim's checkpoints, which describe their quantization in a file of their own.

``describe`` turns that file into a ``quantization_config``. The two hooks do what no layer can do
by itself: join the tensors of static W8A8, and add the biases that smoothing has made.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from vllm_fl._errors import SetupError
from vllm_fl.layers.quantization.schemes import UnsupportedSchemeError
from vllm_fl.support.model_config import MODELSLIM

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

FILE = "quant_model_description.json"

_OLDER_TYPES = (
    "w8a8",
    "w8a8_dynamic",
    "w8a8_mix",
    "w8a8s",
    "w8a8sc",
    "w8a16",
    "w4a8_dynamic",
    "w4a16",
)
_FILES = (FILE, *(f"quant_model_description_{kind}.json" for kind in _OLDER_TYPES))

_AT_RUN_TIME = re.compile(
    r"heads_rotation|kronecker_rotation|\.[qk]_rot\b|\.div\.mul_scale|weight_scale_second"
)
# The scales of an int8 KV cache, and the rotation for an MTP head, which we then refuse.
_UNUSED = re.compile(r"\.(kv_cache_|fa3?_[qkv]\.)(scale|offset)$|^rot\.weight$")
_FUSED = (
    ("gate_proj", "up_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_STATIC = ("W8A8", "W8A8_MIX")
_STATICS = ("deq_scale", "input_scale", "input_offset", "quant_bias")

Weights = Iterator[tuple[str, Tensor]]


def describe(model: ModelConfig) -> dict[str, Any] | None:
    """Return the ``quantization_config`` of a ModelSlim checkpoint, or ``None`` for any other."""
    if (description := _description(model)) is None:
        return None
    metadata = description.get("metadata")
    if isinstance(metadata, dict) and metadata.get("quarot"):
        raise UnsupportedSchemeError("a ModelSlim checkpoint with online rotations (QuaRot)")
    layers: dict[str, str] = {}
    for name, kind in description.items():
        if found := _AT_RUN_TIME.search(name):
            raise UnsupportedSchemeError(f"a ModelSlim checkpoint with {found[0].strip('.')}")
        if name.endswith((".weight", "_proj")) and not name.endswith(".module.weight"):
            layer = _first_expert(name.removesuffix(".weight"))
            if layers.setdefault(layer, str(kind)) != kind:
                raise UnsupportedSchemeError(f"experts of one layer in different types ({name})")
    if not layers:
        raise SetupError(f"the checkpoint's {FILE} gives no weight a type.")
    listed = {name.removesuffix(".bias") for name in description if name.endswith(".bias")}
    wrapped = [name.removesuffix(".module") for name in sorted(listed) if name.endswith(".module")]
    folded = [name for name, kind in layers.items() if kind in _STATIC and name not in listed]
    biased = {*map(_first_expert, listed), *wrapped, *folded}
    w8a8 = [name for name, kind in layers.items() if kind in (*_STATIC, "W8A8_DYNAMIC")]
    optional = description.get("optional")
    return dict(
        quant_method=MODELSLIM,
        layers=layers,
        group_sizes=_group_sizes(model, layers, description.get("group_size")),
        biased=sorted(biased),
        folded=folded,  # their bias is only in quant_bias
        wrapped=[name for name in wrapped if f"{name}.weight" in description],
        expanded=[name for name in w8a8 if "FLOAT" in map(layers.get, _fused_with(name))],
        zero_biased=[
            name for name in layers if name not in biased and biased & {*_fused_with(name)}
        ],
        is_rotated=bool(isinstance(optional, dict) and optional.get("quarot")),
        rotates_for_mtp=bool(description.get("is_rot_used")),
    )


def _fused_with(layer: str) -> list[str]:
    """Return the layers that vLLM fuses with this one, other than experts."""
    stem, _, leaf = layer.rpartition(".")
    groups = () if _EXPERT.search(layer) else _FUSED
    return [f"{stem}.{x}" for names in groups if leaf in names for x in names if x != leaf]


def _description(model: ModelConfig) -> dict[str, Any] | None:
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

    file = None
    with suppress(Exception):  # the Hub is out of reach; the loader refuses int8 weights anyway
        file = next(
            (x for x in _FILES if file_or_path_exists(model.model, x, model.revision)), None
        )
    found = getattr(model.hf_config, "quantization_config", None)
    if file:
        try:
            return dict(json.loads(get_hf_file_bytes(file, model.model, model.revision)))
        except (ValueError, TypeError) as error:
            raise SetupError(f"the checkpoint's {file} is not valid: {error}.") from error
    if isinstance(found, dict) and any(key.endswith(".weight") for key in found):  # an older form
        return found
    if model.quantization == MODELSLIM or getattr(model.hf_config, "quantize", None):
        raise SetupError(
            f"{model.model} has no {FILE}, which a ModelSlim checkpoint needs. "
            "For another format, leave out --quantization."
        )
    return None


def _group_sizes(model: ModelConfig, layers: dict[str, str], stated: Any) -> dict[str, int]:
    """Return the columns that share a scale, where a row has several. Only the shapes say so."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    tensors, sizes = get_safetensors_params_metadata(model.model, revision=model.revision), {}
    for layer, kind in layers.items():
        weight, scales = (tensors.get(f"{layer}.{x}") for x in ("weight", "weight_scale"))
        if weight and scales and (groups := [*scales["shape"], 1, 1][1]) > 1:
            sizes[layer] = weight["shape"][-1] // groups
        elif not weight and kind == "W8A16" and isinstance(stated, int) and stated > 0:
            sizes[layer] = stated
    return sizes


def _first_expert(name: str) -> str:
    return _EXPERT.sub("0", name)


def get_all_weights(
    original: Callable[..., Weights],
    self: Any,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> Weights:
    """Hook for the loader's ``get_all_weights``: gives a ModelSlim checkpoint's in today's form."""
    weights = original(self, model_config, *args, **kwargs)
    if model_config.quantization != MODELSLIM:
        return weights
    config = model_config.hf_config.quantization_config
    return _fusable(config, _as_dynamic(config, _unwrapped(config, weights)))


def _unwrapped(config: dict[str, Any], weights: Weights) -> Weights:
    """Give a smoothed norm the tensors of its ``module``, where older files keep them."""
    wrapped, seen = set(config["wrapped"]), dict[str, Tensor]()
    for stored, tensor in weights:
        name = re.sub(r"\.module(?=\.(weight|bias)$)", "", stored)
        norm, _, leaf = name.rpartition(".")
        is_twice = norm in wrapped and leaf == "weight"
        if is_twice and not seen.setdefault(norm, tensor).equal(tensor):
            _refuse_plain_readers(norm, config["layers"])
        if not (norm in wrapped and name == stored) and not _UNUSED.search(name):
            yield name, tensor


def _refuse_plain_readers(norm: str, layers: dict[str, str]) -> None:
    """A norm that has kept its unsmoothed weight has kept it for the plain layers behind it."""
    block = norm.rpartition(".")[0] + "."
    for layer, kind in layers.items():
        is_behind = layer.startswith(block) and not re.search(r"norm|(down|o)_proj$", layer)
        if is_behind and kind == "FLOAT":
            raise SetupError(
                f"the checkpoint's {norm} has one weight for quantized layers, and another for "
                f"{layer}. Quantize the model again with a newer ModelSlim."
            )


def _as_dynamic(config: dict[str, Any], weights: Iterable[tuple[str, Tensor]]) -> Weights:
    """Turn static W8A8's tensors into the weight's scale, and a bias. They come in any order."""
    folded, held = set(config["folded"]), defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in weights:
        layer, _, leaf = name.rpartition(".")
        if (kind := config["layers"].get(first := _first_expert(layer))) not in _STATIC:
            yield name, tensor
            continue
        has_scale = kind == "W8A8_MIX"  # which is more exact than one from a bfloat16 input_scale
        if leaf not in (*_STATICS, "weight_offset") and (has_scale or leaf != "weight_scale"):
            yield name, tensor
        if leaf not in (*_STATICS, "weight"):
            continue
        parts = held[layer]
        parts[leaf] = tensor.sum(dim=-1, dtype=torch.int32) if leaf == "weight" else tensor
        if len(parts) <= len(_STATICS):
            continue
        steps = held.pop(layer)["deq_scale"].flatten()
        if steps.dtype == torch.int64:  # a float32's bits, in its low half
            steps = steps.int().view(torch.float32)
        if not has_scale:
            yield f"{layer}.weight_scale", (steps / parts["input_scale"].float())[:, None]
        if first in folded:
            shift = parts["weight"] * parts["input_offset"].double()
            bias = (parts["quant_bias"].flatten() + shift).round().float() * steps
            takes_none = _EXPERT.search(layer) or layer.endswith(("lm_head", "kv_b_proj"))
            if not takes_none or bias.any():
                yield f"{layer}.bias", bias
    for layer, parts in held.items():  # vLLM does not read the weights of other ranks' experts
        if "weight" in parts:
            lacking = next(leaf for leaf in _STATICS if leaf not in parts)
            raise SetupError(f"the checkpoint lacks {layer}.{lacking}, which W8A8 needs.")


def _fusable(config: dict[str, Any], weights: Weights) -> Weights:
    """Make the parts of a fused layer alike: all have a bias if one has, and likewise are plain."""
    held: dict[str, dict[str, Tensor]] = {layer: {} for layer in config["expanded"]}
    for name, tensor in weights:
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight" and layer in config["zero_biased"]:
            per_byte = 2 if config["layers"][layer] == "W4A8_DYNAMIC" else 1
            yield f"{layer}.bias", torch.zeros(len(tensor) * per_byte, device="cpu")
        if layer not in held or leaf == "bias":
            yield name, tensor
        elif leaf == "weight_offset":
            if tensor.any():
                raise SetupError(f"the checkpoint's {name} is not zero, as its type needs.")
        elif len(parts := held[layer] | {leaf: tensor}) < 2:
            held[layer] = parts
        else:
            held[layer] = {}
            yield f"{layer}.weight", parts["weight"] * parts["weight_scale"].float().view(-1, 1)


def initialize_model(
    original: Callable[..., Module], vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> Module:
    """Hook for ``initialize_model``: adds the biases that only the checkpoint has.

    vLLM would drop them without a word. One that no layer can take stops the start later.
    """
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader import utils

    model, config = original(vllm_config, *args, **kwargs), vllm_config.quant_config
    if not (biased := set(getattr(config, "biased", ()))):
        return model
    layer: Any
    for name, layer in model.named_modules():
        if getattr(layer, "bias", None) is not None:
            continue
        if isinstance(layer, LinearBase):
            # MLA reads the weight of kv_b_proj, and never calls the layer.
            adds = not (layer.skip_bias_add or name.endswith("kv_b_proj"))
            if adds and biased & {name, layer.prefix, *config.parts(layer.prefix)}:
                rows = getattr(layer, "output_size_per_partition", layer.output_size)
                layer.bias = torch.nn.Parameter(torch.zeros(rows), requires_grad=False)
                vars(layer.bias).update(output_dim=0, weight_loader=layer.weight_loader)
        elif name in biased and "RMSNorm" in type(layer).__name__:
            layer.bias = torch.nn.Parameter(torch.zeros(layer.weight.shape), requires_grad=False)
            layer.forward, layer.fl_added_bias = partial(_with_bias, layer, layer.forward), False
    if record := getattr(utils, "record_metadata_for_reloading", None):
        record(model)
    return model


def _with_bias(norm: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        norm.fl_added_bias = True
    result = forward(*args, **kwargs)
    if isinstance(result, Tensor):
        return result + norm.bias
    return result[0] + norm.bias, *result[1:]  # beside the residual


def check_biases_were_added(model: Module) -> None:
    """Raise if an uncompiled pass of the decoder has used a smoothed norm without calling it."""
    for name, layer in model.named_modules():
        if ".layers." in f".{name}" and getattr(layer, "fl_added_bias", None) is False:
            raise SetupError(
                f"the checkpoint has {name}.bias, which vLLM's {type(model).__name__} would leave "
                "out: it fuses that norm. Quantize the model without a shift in its smoothing."
            )
