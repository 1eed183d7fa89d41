"""Quantizes checkpoints with ModelSlim's own quantizers and writer. ``modelslim.write`` runs it."""

import json
import re
import sys
from pathlib import Path

import torch
from msmodelslim.core.quant_service.modelslim_v1.save import ascendv1, interface
from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
from msmodelslim.model.interface import IModel
from safetensors.torch import load_file, save_file


def rounding(dtype, scope, symmetric=True):
    return dict(dtype=dtype, scope=scope, symmetric=symmetric, method="minmax")


CHANNELS, TOKENS = rounding("int8", "per_channel"), rounding("int8", "per_token")
TYPES = {
    "W8A8_DYNAMIC": dict(weight=CHANNELS, act=TOKENS),
    "W8A8": dict(weight=CHANNELS, act=rounding("int8", "per_tensor", False)),
    "W8A8_MIX": dict(weight=CHANNELS, act=rounding("int8", "pd_mix", False)),
    "W8A16": dict(weight=CHANNELS),
    "W4A8_DYNAMIC": dict(weight=rounding("int4", "per_channel"), act=TOKENS),
}


class Adapter(IModel, interface.AscendV1GlobalModelDtypeInterface):
    model_type = model_path = trust_remote_code = None

    def __init__(self, folder, dtype):
        self.model_path, self.dtype = Path(folder), getattr(torch, dtype)

    def get_global_model_torch_dtype(self):
        return self.dtype


def quantize(layer, kind):
    """Gives ModelSlim's layer, and the weight that its own forward multiplies by."""
    if kind == "W8A16 in groups":
        module = in_groups(layer)
    else:
        quantizer = LinearQuantizer(LinearQConfig(**TYPES[kind]))
        quantizer.setup(layer)
        quantizer(torch.randn(8, layer.in_features) * (0.2 + torch.rand(())) + 0.5)
        module = quantizer.deploy()
    found = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                found.append(args[1])
            return function(*args, **kwargs or {})

    with Watch():
        module(torch.randn(2, layer.in_features))
    return module, found[0]


def in_groups(layer, size=32):
    """ModelSlim finds such scales only by a calibration that takes long."""
    from msmodelslim import ir
    from msmodelslim.ir.qal import QDType, QParam, QStorage

    groups = layer.weight.unflatten(1, (-1, size))
    scale = (groups.amax(2) - groups.amin(2)).clamp(min=1e-3) / 254
    offset = (-127 - groups.amin(2) / scale).round()
    codes = (groups / scale[..., None] + offset[..., None]).round().clamp(-128, 127)
    param = QParam(ir.int8_per_group_asym, dict(scale=scale, offset=offset, group_size=size))
    storage = QStorage(QDType.INT8, codes.flatten(1).to(torch.int8))
    return ir.W8A16StaticPerGroupFakeQuantLinear(None, param, storage, layer.bias)


@torch.no_grad()
def write(plain, folder, types, dtype):
    file, model = Path(plain, "model.safetensors"), torch.nn.Module()
    weights = {name: x.clone() for name, x in load_file(file).items()}
    torch.manual_seed(0)
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        parent = model
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, torch.nn.Module())
            parent = parent._modules[part]
        parent.register_parameter(leaf, torch.nn.Parameter(tensor, requires_grad=False))
    for name, plain_layer in list(model.named_modules()):
        kind = next((kind for pattern, kind in types.items() if re.search(pattern, name)), "FLOAT")
        if kind != "FLOAT" and f"{name}.weight" in weights:
            layer = torch.nn.Linear(*reversed(plain_layer.weight.shape))
            layer.weight, layer.bias = plain_layer.weight, getattr(plain_layer, "bias", None)
            module, weights[f"{name}.weight"] = quantize(layer, kind)
            model.set_submodule(name, module)
    config = ascendv1.AscendV1Config(save_directory=folder)
    ascendv1.AscendV1Saver(model, config, Adapter(plain, dtype)).post_run()
    save_file({name: x.contiguous() for name, x in weights.items()}, file, {"format": "pt"})


if __name__ == "__main__":
    for line in sys.stdin:
        write(*json.loads(line))
        print("written", flush=True)
