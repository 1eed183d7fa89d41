"""Quantizes a test checkpoint with compressed-tensors.

The original gets the dequantized weights, so that it can serve as the oracle.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Weights = dict[str, torch.Tensor]
PROJECTIONS = r".*(_proj|_proj_with_mqa|in_proj_\w+|\.w[123]|query_key_value|dense\w*)$"
INT8_TOKENS = dict(num_bits=8, strategy="token", dynamic=True)
W8A8 = dict(weights=dict(num_bits=8, strategy="channel"), input_activations=INT8_TOKENS)


def compressed(
    plain: str | Path,
    folder: Path,
    *groups: dict[str, Any],
    ignore: Sequence[str] = ("lm_head",),
    layers: str = PROJECTIONS,
) -> str:
    """Write the quantized checkpoint. ``groups`` are the library's ``config_groups``."""
    weights = copy_config(plain, folder)
    schemes = [dict(targets=["Linear"]) | group for group in groups]
    save_weights(weights | compress(weights, folder, schemes, list(ignore), layers), plain)
    return str(folder)


def compress(
    weights: Weights, folder: Path, groups: list[dict[str, Any]], ignore: list[str], layers: str
) -> Weights:
    """Write the checkpoint, and return the quantized layers' weights, dequantized."""
    import compressed_tensors.quantization as library
    from compressed_tensors import ModelCompressor

    model: Any = torch.nn.Module()
    restored = {}
    for name in matching_layers(weights, layers):
        *path, last = name.split(".")
        parent = model
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, torch.nn.Module())
            parent = parent._modules[part]
        weight = weights[f"{name}.weight"]
        rows, columns = weight.shape
        parent.add_module(last, torch.nn.Linear(columns, rows, bias=False, device="meta"))
        parent._modules[last].weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    named = {f"group_{number}": group for number, group in enumerate(groups)}
    config = library.QuantizationConfig(config_groups=named, ignore=ignore)
    library.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "quantization_scheme"):
            restored[f"{name}.weight"] = _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.quantization_config.ignore = ignore  # it lists only what our partial model has
    compressor.compress_model(model)
    compressor.update_config(str(folder))
    kept = {name: tensor for name, tensor in weights.items() if name not in restored}
    save_weights(kept | model.state_dict(), folder)
    return restored


def _calibrate(layer: Any) -> Any:
    """Set a layer's scales for round-to-nearest, and return the dequantized weight."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, (rows, groups) = layer.quantization_scheme.weights, (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.view(rows, len(layer.weight) // rows, groups, -1)
    scale, zero = calculate_qparams(blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)), settings)
    scale, zero = scale.view_as(layer.weight_scale), zero.view_as(layer.weight_scale)
    for name, value in dict(weight_scale=scale, weight_zero_point=zero, input_scale=0.05).items():
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(torch.as_tensor(value))
    return fake_quantize(layer.weight, layer.weight_scale.data, zero, settings)


def rounding(reference: Any, layers: str = "") -> Callable[[list[int]], torch.Tensor]:
    """Return a ``Reference``'s ``logits``, with these layers' inputs rounded as W8A8 has them."""
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    settings = QuantizationArgs(**INT8_TOKENS)
    weights = {
        x.untyped_storage().data_ptr()
        for name, x in reference.model.named_parameters()
        if "_proj" in name and layers in name
    }

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if (
                call is torch.nn.functional.linear
                and args[1].untyped_storage().data_ptr() in weights
            ):
                x = args[0].float()
                steps = calculate_qparams(*x.aminmax(dim=-1, keepdim=True), settings)
                args = (fake_quantize(x, *steps, settings).to(args[0].dtype), *args[1:])
            return call(*args, **kwargs or {})

    def logits(tokens: list[int]) -> Any:
        with Rounding():
            return reference.logits(tokens)

    if hasattr(reference.model, "set_experts_implementation"):
        reference.model.set_experts_implementation("eager")
    return logits


def matching_layers(weights: Weights, pattern: str) -> list[str]:
    """Return the names of the layers that match a regular expression."""
    names = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    return [name for name in names if re.match(pattern, name)]


def copy_config(source: str | Path, folder: Path) -> Weights:
    """Copy a checkpoint's JSON files, and return its weights."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path in Path(source).glob("*.json"):
        shutil.copyfile(path, Path(folder, path.name))
    return {k: v.clone() for k, v in load_file(Path(source, "model.safetensors")).items()}


def save_weights(weights: Weights, folder: str | Path) -> None:
    """Write ``model.safetensors``."""
    dense = {name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(dense, Path(folder, "model.safetensors"), {"format": "pt"})
