"""Patches real vLLM and torch, and writes what happened to the JSON file named in the arguments."""

import json
import sys
from pathlib import Path

import torch

from patchkit import Engine, PatchSet, Replace, Wrap
from support.toy_host import ToyHost, patch

MODEL = """
import torch

def function(x): return x + 1
def second(x): return x + 2
def replaced(x): return x + 3
@torch.compile(backend="eager")
def compiled(x): return x + 4

class Layer(torch.nn.Module):
    def forward(self, x): return x + 5
    @staticmethod
    def static(x): return x + 6
"""


def engine_for(*patches):
    return Engine(PatchSet(name="real", host="vllm", patches=patches))


def moved():
    calls = []

    def record(original, a, b):
        calls.append((a, b))
        return original(a, b)

    engine = engine_for(
        patch("single", "vllm.utils:cdiv", Wrap(record)),
        patch("tuple", ("vllm.utils:cdiv", "vllm.utils.math_utils:cdiv"), Wrap(record)),
    )
    engine.apply()
    from vllm.utils import math_utils
    from vllm.v1 import kv_cache_interface

    calls.clear()
    kv_cache_interface.cdiv(7, 2)
    wrapper = math_utils.cdiv

    def copies():
        modules = [m for name, m in sys.modules.items() if name.startswith("vllm.")]
        return sum(vars(m).get("cdiv") is wrapper for m in modules if m not in (None, math_utils))

    seen = {outcome.id: str(outcome) for outcome in engine.report()}
    seen.update(calls=calls, copies_patched=copies())
    engine.revert()
    return {**seen, "copies_left": copies()}


def inert(toy):
    from vllm.config import CacheConfig

    def smaller(original, self, *args, **kwargs):
        original(self, *args, **{"gpu_memory_utilization": 0.25, **kwargs})

    toy.load("toy.api", "import pydantic\nclass Request(pydantic.BaseModel):\n  n: int = 1")
    validator = next(iter(CacheConfig.__pydantic_decorators__.field_validators))
    config = "vllm.config.cache:CacheConfig"
    engine = engine_for(
        patch("default", f"{config}.gpu_memory_utilization", Replace(0.5)),
        patch("validator", f"{config}.{validator}", Wrap(lambda f, *args: f(*args))),
        patch("model", "toy.api:Request.n", Replace(2)),
        patch("init", f"{config}.__init__", Wrap(smaller)),
    )
    seen = {outcome.id: str(outcome) for outcome in engine.apply()}
    seen["through_init"] = CacheConfig().gpu_memory_utilization
    engine.revert()
    return seen


def add_100(original, *args, **kwargs):
    return original(*args, **kwargs) + 100


def compiled(toy):
    model = toy.load("toy.model", MODEL)
    user = toy.load("toy.user", "from toy.model import function")
    layer = model.Layer()

    # The targets are called from compiled code; as its entry point, even a proxy would run.
    @torch.compile(backend="eager", fullgraph=True)
    def run(x):
        return {
            "function": model.function(x),
            "second": model.second(x),
            "copy": user.function(x),
            "method": layer(x),
            "static": layer.static(x),
            "replaced": model.replaced(x),
            "compiled": model.compiled(x),
        }

    wrapped = ("function", "second", "Layer.forward", "Layer.static", "compiled")
    engine = engine_for(
        *(patch(name, f"toy.model:{name}", Wrap(add_100)) for name in wrapped),
        patch("replaced", "toy.model:replaced", Replace(lambda x: x + 103)),
    )
    rounds = []
    for step in (engine.report, engine.apply, engine.revert):
        step()
        torch.compiler.reset()
        rounds.append(run(torch.zeros(())))
    return {case: [results[case].item() for results in rounds] for case in rounds[0]}


if __name__ == "__main__":
    output = Path(sys.argv[1])
    host = ToyHost(output.parent / "site")
    output.write_text(
        json.dumps({"moved": moved(), "inert": inert(host), "compiled": compiled(host)})
    )
