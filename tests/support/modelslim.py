"""Checkpoints in ModelSlim's format, from ModelSlim itself, which runs in a process of its own."""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import models
from vllm_fl.probes.quantization import matching_layers, save_weights

DESCRIPTION = "quant_model_description.json"
EVERY_TYPE = {
    "q_proj": "W8A8",
    "[kv]_proj": "W8A8_MIX",
    r"0\.self_attn\.o_proj": "W8A16",
    "o_proj": "W8A16 in groups",
    r"0\.mlp.*(gate|up)_proj": "W4A8_DYNAMIC",
    r"0\.mlp.*down_proj": "W8A8",
    "_proj": "W8A8_DYNAMIC",
}


@cache
def _writer():
    script = Path(__file__).parents[2] / "scripts/env"
    command = ["flock", script, script, "modelslim"]  # another test process may be building it
    packages = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("modelslim_writer.py")],
        env=os.environ | dict(PYTHONPATH=packages),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process


def write(plain, folder, types, dtype="float16"):
    """``types`` is by a pattern of layer names. The plain folder gets the dequantized weights."""
    Path(folder).mkdir(0o750)
    print(json.dumps([str(plain), str(folder), types, dtype]), file=_writer().stdin, flush=True)
    assert "written\n" in iter(_writer().stdout.readline, "")
    return str(folder)


def edit(folder, change):
    """Lets ``change`` edit the checkpoint's tensors and its description."""
    (file,), path = Path(folder).glob("*.safetensors"), Path(folder, DESCRIPTION)
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    change(tensors, description := json.loads(path.read_text()))
    save_file(tensors, file)
    path.write_text(json.dumps(description))


def smooth(plain, pattern=r"input_layernorm|self_attn\.[qkv]_proj"):
    """Gives these layers biases that the architecture lacks, as smoothing with a shift does."""
    weights = {name: x.clone() for name, x in load_file(Path(plain, "model.safetensors")).items()}
    generator = torch.Generator().manual_seed(0)
    for name in matching_layers(weights, f".*({pattern})$"):
        weights[f"{name}.bias"] = 0.3 * torch.randn(
            len(weights[f"{name}.weight"]), generator=generator
        )
    save_weights(weights, plain)


def reference(plain, dtype=torch.float32):
    """transformers, with the biases that ``smooth`` has added."""
    found = models.Reference(plain, dtype)
    for name, bias in load_file(Path(plain, "model.safetensors")).items():
        if name.endswith(".bias") and name not in found.model.state_dict():
            layer = found.model.get_submodule(name.removesuffix(".bias"))
            layer.register_forward_hook(lambda _, __, y, bias=bias: y + bias.to(y.dtype))
    return found
