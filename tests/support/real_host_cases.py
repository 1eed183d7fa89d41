"""Patches real vLLM and torch, and writes what happened to the JSON file named in the arguments."""

import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from patchkit import Edit, Engine, PatchSet, Ref, Replace, Wrap, WrapCall
from patchkit._runtime.attributes.functions import layers_behind
from patchkit._runtime.undo.bodies import edited_function
from support.toy_host import ToyHost, patch

MODEL = """
import torch

def function(x): return x + 1
def second(x): return x + 2
def replaced(x): return x + 3
@torch.compile(backend="eager")
def compiled(x): return x + 4

def calls(x): return torch.add(x, 7)
def leaf(x): return x + 8
def caller(x): return leaf(leaf(x) - 8)

class Edited(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x): return x + 9

class Layer(torch.nn.Module):
    def forward(self, x): return x + 5
    @staticmethod
    def static(x): return x + 6
"""
REPLIES = """
from typing import Optional
import pydantic
class Usage(pydantic.BaseModel):
    tokens: int = 0
class Reply(pydantic.BaseModel):
    usage: Usage | None = pydantic.Field(default_factory=Usage)
    parts: Optional[dict[str, list[Usage]]] = None
    earlier: Optional["Reply"] = None
class Batch(pydantic.BaseModel):
    replies: list[Reply]
@pydantic.dataclasses.dataclass
class Config:
    usage: Usage
"""
KERNELS = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({})], key=[])
@triton.jit
def tuned(out):
    tl.store(out, 5)

@triton.jit(do_not_specialize=["step"])
def fill(out, step):
    offsets = tl.arange(0, 4)
    tl.store(out + offsets, offsets * step + 1)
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


def compiled_edits(toy):
    model = toy.load("toy.model")
    layer = model.Edited()
    run = torch.compile(lambda x: (model.calls(x), layer(x)), backend="eager", fullgraph=True)
    entry = torch.compile(model.calls, backend="eager", fullgraph=True)
    engine = engine_for(
        patch("call", "toy.model:calls", WrapCall("torch.add", add_100)),
        patch("edit", "toy.model:Edited.forward", Edit("9", "9 + more", {"more": 100})),
    )
    rounds = []
    for step in (engine.report, engine.apply, engine.revert):
        step()  # with no reset: what was compiled before has to follow
        rounds.append([x.item() for x in (*run(torch.zeros(())), entry(torch.zeros(())))])
    return rounds


def compiled_during(toy):
    model = toy.load("toy.model")
    engine = engine_for(patch("p", "toy.model:leaf", Wrap(add_100), during="toy.model:caller"))
    engine.apply()
    zero = torch.zeros(())
    seen = [torch.compile(f, backend="eager")(zero).item() for f in (model.caller, model.leaf)]
    seen.append(torch.compile(lambda x: model.caller(x) + 0, backend="eager")(zero).item())
    torch.compiler.reset()
    try:
        seen.append(torch.compile(model.caller, backend="eager", fullgraph=True)(zero).item())
    except Exception as error:
        seen.append(type(error).__name__)
    engine.revert()
    return seen


def kernels(toy):
    """Triton's interpreter runs one copy. Of the other, Triton tells what it would compile."""
    compiled = toy.load("toy.compiled", KERNELS)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        interpreted = toy.load("toy.interpreted", KERNELS)
        fill, rounds = interpreted.fill, []
        edits = [Edit("1", "10"), Edit("offsets * step", "-(__old__)")]
        first, second = (
            engine_for(patch(f"p{n}", "toy.interpreted:fill", edit)) for n, edit in enumerate(edits)
        )
        for step in (first.report, first.apply, second.apply, first.revert, second.revert):
            step()
            fill[(1,)](out := torch.zeros(4, dtype=torch.int32), 2)
            rounds.append(out.tolist())
    engine = engine_for(
        patch("plain", "toy.compiled:fill", edits[0]),
        patch("tuned", "toy.compiled:tuned", Edit("5", "6")),
        patch("hook", "toy.compiled:fill", WrapCall("tl.store", add_100)),
        patch("inner", "toy.compiled:fill.fn", Edit("4", "8")),
    )
    fill, tuned, sources, keys = compiled.fill, compiled.tuned.fn, [], []
    for step in (engine.report, engine.apply, engine.revert):
        step()
        sources.append([kernel.src.splitlines()[-1].strip() for kernel in (fill, tuned)])
        keys.append(fill.cache_key)
        if step == engine.apply:
            outcomes = {outcome.id: str(outcome) for outcome in engine.report()}
    return {"rounds": rounds, "sources": sources, "keys": keys, **outcomes}


def recompiled():
    """Python's own import is the oracle: unedited, each function must compile to what runs."""
    count = 0
    for name in (
        "v1.core.sched.scheduler",
        "v1.engine.core",
        "v1.engine.async_llm",
        "config.model",
    ):
        module = importlib.import_module(f"vllm.{name}")
        for owner in (module, *(v for v in vars(module).values() if isinstance(v, type))):
            for key, member in list(vars(owner).items()):
                code = getattr(function := layers_behind(member, key)[-1], "__code__", None)
                if getattr(code, "co_filename", "") == module.__file__ and code.co_name == key:
                    count += bool(edited_function(function))
    return count


def embedded(toy):
    import pydantic

    api = toy.load("toy.replies", REPLIES)
    toy.write("plug", "import toy.replies\nclass Detailed(toy.replies.Usage):\n  extra: int = 0")
    original = api.Usage

    def dump():
        usage = {"tokens": 5, "extra": 2}
        reply = {"usage": usage, "parts": {"a": [usage]}, "earlier": {"usage": None}}
        return api.Batch(replies=[reply]).model_dump(exclude_none=True)["replies"][0]

    rounds = [dump()]
    engine = engine_for(patch("p", "toy.replies:Usage", Replace(Ref("plug:Detailed"))))
    warnings = engine.apply()["p"].warnings
    later = pydantic.create_model("Later", usage=(api.Usage, ...))
    later(usage=api.Reply().usage)
    rounds.append(dump())
    engine.revert()
    later(usage=original())
    return {"rounds": [*rounds, dump()], "warnings": warnings}


if __name__ == "__main__":
    output = Path(sys.argv[1])
    host = ToyHost(output.parent / "site")
    seen = {"moved": moved(), "recompiled": recompiled()}
    for case in (inert, compiled, compiled_edits, compiled_during, embedded, kernels):
        seen[case.__name__] = case(host)
    output.write_text(json.dumps(seen))
