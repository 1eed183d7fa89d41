"""Drives TRL's own clients, with nothing of vllm-fl's: trl_run.py URL FOLDER PROMPTS STEPS"""

import json
import socket
import sys
from importlib.util import find_spec, module_from_spec

import requests
from accelerate import PartialState
from safetensors.torch import load_file

# The package's own body imports TRL's trainers, and with them pandas and datasets.
sys.modules["trl.generation"] = module_from_spec(find_spec("trl.generation"))
url, folder, prompts, steps = *sys.argv[1:3], *map(json.loads, sys.argv[3:])


def checkpoint(number):
    weights = load_file(f"{folder}/{number}/model.safetensors")
    return weights, [(name, "float32", list(tensor.shape)) for name, tensor in weights.items()]


def served():
    body = dict(prompt=prompts, max_tokens=steps, temperature=0, ignore_eos=True)
    answer = requests.post(f"{url}/v1/completions", json=body | {"return_token_ids": True})
    return [choice["token_ids"] for choice in answer.json()["choices"]]


def as_grpo():
    from trl.generation.vllm_client import VLLMClient

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    weights, metadata = checkpoint(0)
    client = VLLMClient(url, group_port=port)
    client.init_communicator("cuda")  # it takes no other word, and without an index uses none
    client.update_named_params(metadata, iter(weights.items()))
    client.close_communicator()
    return served()


def as_asynchronous_grpo():
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.weight_transfer import WeightTransferClient

    PartialState(cpu=True)
    weights, metadata = checkpoint(1)
    columns = map(list, zip(*metadata, strict=True))
    info = dict(zip(("names", "dtype_names", "shapes"), columns, strict=True))
    client = WeightTransferClient(AsyncVLLMClient(url, timeout=120), info)
    client.init_weight_transfer()
    body = dict(prompt=prompts[0], max_tokens=240, temperature=0, ignore_eos=True, stream=True)
    rollout = requests.post(f"{url}/v1/completions", json=body, stream=True).iter_lines()
    next(rollout)
    client.pause()
    client.send_weights(iter(weights.items()))
    client.resume()
    assert any(b'"finish_reason":"length"' in line for line in rollout)
    client.destroy()
    return served()


result = {"VLLMClient": as_grpo()}
if find_spec("trl.generation.weight_transfer"):
    result["WeightTransferClient"] = as_asynchronous_grpo()
print("RESULT", json.dumps(result))
