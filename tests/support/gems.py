"""A script: FlagGems' real kernels through our adapters, under Triton's interpreter.

The interpreter has no device, so FlagGems' device queries, autotuner and launch cache get
stand-ins. Its kernels are untouched.
"""

import contextlib
import functools
import json
import operator
import os
import sys
import tempfile
import types
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpretedFunction
from triton.runtime.jit import JITFunction

from vllm_fl.devices.cpu import CPU
from vllm_fl.ops import OpManager, Spec, aten
from vllm_fl.ops.policy import Policy
from vllm_fl.ops.samples import typical_specs


class Interpreter(CPU):
    def runs_triton(self):
        return True


def import_without_a_device():
    card = types.SimpleNamespace(
        name="interpreter", major=8, minor=0, multi_processor_count=1, L2_cache_size=2**20
    )
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_name = lambda device=None: card.name
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    target = types.SimpleNamespace(backend="cuda", arch=80, warp_size=32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_benchmarker=lambda: lambda *args, **kwargs: [0.0] * 3,
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
        )
    )
    # FlagGems' wrappers insist on the compiler's class, so that class is made to interpret.
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.run = lambda self, *args, **kwargs: interpreted(self.fn).run(*args, **kwargs)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    # Arguments are on the host already, and FlagGems' strided buffers cannot be copied.
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda self, *args: None
    import flag_gems
    from flag_gems.utils.libentry import LibEntry

    LibEntry.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs)
    # The interpreter has no libdevice, from which the GELU kernels take these.
    gelu = sys.modules["flag_gems.fused.gelu_and_mul"]
    gelu.erf = lambda x: tl.math.erf(x)
    gelu.tanh = lambda x: 1 - 2 / (tl.math.exp(2 * x) + 1)
    gelu.pow = lambda x, power: functools.reduce(operator.mul, [x] * power)
    return flag_gems


def more_specs():
    routing = dict(experts=16, top_k=4, renormalize=False, scaled=True)
    rotary = dict(head_size=32, neox=False)
    return [
        Spec.of("gelu_and_mul", torch.float32, size=48, approximate="none"),
        Spec.of("rotary_embedding", torch.float32, rotary_dim=32, **rotary),
        Spec.of("rotary_embedding", torch.float32, rotary_dim=16, **rotary),
        Spec.of("topk_routing", torch.float32, scoring="sigmoid", biased=True, **routing),
        Spec.of("topk_routing", torch.float32, scoring="sigmoid", biased=False, **routing),
    ]


def choices(specs, **policy):
    manager = OpManager(Interpreter(), torch.device("cpu"), policy=Policy(strict=True, **policy))
    for spec in specs:
        manager.resolve(spec)
    return {
        str(choice.spec): [choice.backend, choice.notes["flagos"]] for choice in manager.choices
    }


def overrides(gems, **policy):
    library = aten.override_torch(Policy(**policy))
    if library is None:
        return None
    library._destroy()
    return gems.all_registered_ops()


def main():
    gems = import_without_a_device()
    specs = [*typical_specs(torch.float32, 64), *typical_specs(torch.float16, 64)[:6]]
    record = Path(tempfile.mkdtemp(dir=os.environ["VLLM_CACHE_ROOT"]), "missing", "ops.log")
    os.environ["FLAGGEMS_ENABLE_OPLIST_PATH"] = str(record)
    facts = {
        "unasked": overrides(gems),
        "off": overrides(gems, use_flaggems=False, prefer="flagos"),
        "denied": overrides(gems, deny=("mm", "sofmax")),
        "allowed": overrides(gems, allow=("mm", "silu_and_mul")),
        "preferred": choices([*specs, *more_specs()], prefer="flagos"),
        "listed": choices(specs[:4], prefer="flagos", deny=("rms_norm",)),
        "disabled": choices(specs[:1], prefer="flagos", use_flaggems=False),
        "record": record.read_text(),
    }
    print("RESULT", json.dumps(facts))


if __name__ == "__main__":
    main()
