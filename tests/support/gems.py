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
from unittest import mock

import torch
import triton
import triton.language as tl
import triton.testing
from triton.runtime.interpreter import GridExecutor, InterpretedFunction
from triton.runtime.jit import JITFunction

from vllm_fl._errors import SetupError
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops import Mode, OpManager, Spec, aten, aten_trial, trial
from vllm_fl.ops.backends import flagos
from vllm_fl.ops.policy import Policy
from vllm_fl.ops.samples import typical_specs

COMPILED = set()
"""What Triton would have compiled: each kernel once for each set of its constants."""


class Interpreter(CPU):
    vendor_kernels = None

    def runs_triton(self):
        return True


@functools.cache
def interpreted(function):
    function.__globals__.setdefault("tl", tl)  # the interpreter insists on seeing it
    return InterpretedFunction(function)


def launch(kernel, *args, **kwargs):
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = [given.get(param.name) for param in kernel.params if param.is_constexpr]
    COMPILED.add((kernel.fn, repr(constants)))
    return interpreted(kernel.fn).run(*args, **kwargs)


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
    triton.testing.do_bench = lambda *args, **kwargs: [0.0] * 3
    # FlagGems' wrappers insist on the compiler's class, so that class is made to interpret.
    JITFunction.run = launch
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
    manager = OpManager(Interpreter(), torch.device("cpu"), policy=Policy(**policy))
    try:
        library = aten.override_torch(manager, torch.float16)
    except SetupError as error:
        return str(error)
    if library is None:
        return None
    library._destroy()
    return sorted(set(gems.all_registered_ops()))


def override_problem(name):
    return aten_trial.disagreement(Spec.of("", torch.float16, name=name), torch.device("cpu"))


def without_samples():
    """With torch on both sides, a trial can fail only for want of a valid call."""
    with mock.patch.object(aten_trial, "_replaced", lambda *args: contextlib.nullcontext()):
        return [name for name in aten.COMMON if override_problem(name)]


def fused_specs(dtype):
    """Those of the operators that FlagGems has a kernel for."""
    lacking = ("grouped_linear", "causal_conv1d", "gated_delta_rule", "state_space_scan")
    return [spec for spec in typical_specs(dtype, 64) if spec.op not in lacking]


def stalling():
    """On a clock that only compiling moves."""
    clock = types.SimpleNamespace(perf_counter=lambda: len(COMPILED))
    few = dict(size=32, inner=16, experts=4, top_k=2, activation="silu")
    specs = [*fused_specs(torch.float32)[:-1], Spec.of("fused_experts", torch.float32, **few)]
    with mock.patch.object(trial, "time", clock):
        trials = [trial.Trial(spec, flagos.__name__, "cpu", Mode()) for spec in specs]
        return [each.spec.op for each in trials if trial._stall(each)]


def main():
    gems = import_without_a_device()
    specs = [*fused_specs(torch.float32), *fused_specs(torch.float16)[:6]]
    record = Path(tempfile.mkdtemp(dir=os.environ["VLLM_CACHE_ROOT"]), "missing", "ops.log")
    os.environ["FLAGGEMS_ENABLE_OPLIST_PATH"] = str(record)
    # The interpreter cannot run all of them.
    others = set(aten.COMMON) - {"softmax", "mul_", "layer_norm"}
    facts = {
        "unasked": overrides(gems),
        "off": overrides(gems, use_flaggems=False, prefer="flagos"),
        "denied": overrides(gems, deny=(*others, "sofmax")),
        "allowed": overrides(gems, allow=("mm", "silu_and_mul", "index", "exponential_")),
        "strict": overrides(gems, allow=("layer_norm",), strict=True),
        "untried": overrides(gems, use_flaggems=True, trial=False),
        "topk": override_problem("topk"),
        "without samples": without_samples(),
        "preferred": choices([*specs, *more_specs()], prefer="flagos"),
        "listed": choices(specs[:4], prefer="flagos", deny=("rms_norm",)),
        "disabled": choices(specs[:1], prefer="flagos", use_flaggems=False),
        "stalling": stalling(),
        "record": record.read_text(),
    }
    print("RESULT", json.dumps(facts))


if __name__ == "__main__":
    main()
