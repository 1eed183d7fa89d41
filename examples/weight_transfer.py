"""Train a model for one step, and push it into the server: weight_transfer.py MODEL URL"""

import sys

import requests
import torch
from transformers import AutoModelForCausalLM

from vllm_fl.weight_transfer import CollectiveSender

name, url = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
text = torch.arange(100, 116)[None]

with CollectiveSender(url, world_size=2) as sender:  # the trainer and one worker
    model(text, labels=text).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    sender.send(model.state_dict())

request = {"prompt": text[0].tolist(), "max_tokens": 1, "temperature": 0, "logprobs": 0}
answer = requests.post(f"{url}/v1/completions", json=request, timeout=60).json()
served = answer["choices"][0]["logprobs"]["token_logprobs"][0]
trained = model(text).logits[0, -1].log_softmax(dim=0).max().item()
assert abs(served - trained) < 1e-3, (served, trained)
print(f"the server agrees with the trainer: log probability {served:.3f}")
