"""What a change inside a body costs: on each call, and to land in vLLM's large modules.

Run it with a Python that has vLLM. It fails where a target is missed.
"""

import ast
import dis
import importlib
import inspect
import os
import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path

from patchkit import Edit, Engine, Patch, PatchSet, WrapCall
from vllm_fl.settings import LOOPBACK

ROUNDS, CALLS, EDITS = 200, 10_000, 50
BODY = "def {name}(a): return leaf(a) if a < {limit} else other(a)\n"
LARGE = [
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.engine.core",
    "vllm.v1.core.kv_cache_utils",
    "vllm.config.model",
    "vllm.config.vllm",
    "vllm.engine.arg_utils",
    "vllm.distributed.parallel_state",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.layers.linear",
    "vllm.model_executor.models.deepseek_v2",
]


def hook(original, *args, **kwargs):
    return original(*args, **kwargs)


def engine_for(changes, host):
    patches = [
        Patch(id=f"p{n}", target=target, change=change, why="Measured.")
        for n, (target, change) in enumerate(changes.items())
    ]
    return Engine(PatchSet(name="bench", host=host, patches=patches), "1")


def landed(engine):
    report = engine.apply()
    assert all(outcome.status == "applied" for outcome in report), list(map(str, report))


def per_call(folder):
    limits = dict(by_hand=5, edited=9, hooked=5)
    source = "def leaf(a): return a\ndef other(a): return a\n"
    source += "".join(BODY.format(name=name, limit=limit) for name, limit in limits.items())
    Path(folder, "bench_host.py").write_text(source)
    sys.path.insert(0, folder)
    host = importlib.import_module("bench_host")
    changes = {"bench_host:edited": Edit("9", "5"), "bench_host:hooked": WrapCall("leaf", hook)}
    landed(engine_for(changes, "bench_host"))

    cases = {
        "by hand": "by_hand(7)",
        "Edit": "edited(7)",
        "beside a WrapCall": "hooked(7)",
        "through a WrapCall": "hooked(1)",
    }
    timers = {
        name: timeit.Timer(call, timer=time.process_time, globals=vars(host))
        for name, call in cases.items()
    }
    rounds = [{name: timer.timeit(CALLS) for name, timer in timers.items()} for _ in range(ROUNDS)]
    ns = {name: min(times[name] for times in rounds) / CALLS * 1e9 for name in timers}
    for name, value in ns.items():
        print(f"{name:20}{value:5.0f} ns{value / ns['by hand']:7.2f} of the one edited by hand")
    steps = [[(i.opname, i.argval) for i in dis.Bytecode(f)] for f in (host.edited, host.by_hand)]
    print(f"the Edit's instructions are those written by hand: {steps[0] == steps[1]}")
    return steps[0] == steps[1] and ns["beside a WrapCall"] / ns["by hand"] < 1.1


def longest_functions(module):
    """Each with a condition that it holds once."""
    tree = ast.parse(inspect.getsource(module))
    scopes = [("", tree), *((f"{c.name}.", c) for c in tree.body if isinstance(c, ast.ClassDef))]
    functions = [
        (prefix + node.name, node)
        for prefix, scope in scopes
        for node in scope.body
        if isinstance(node, ast.FunctionDef) and not node.decorator_list
    ]
    for name, node in sorted(functions, key=lambda f: f[1].lineno - f[1].end_lineno):
        nodes = list(ast.walk(node))
        counts = Counter(ast.unparse(n) for n in nodes if isinstance(n, ast.Compare))
        if once := [text for text, count in counts.items() if count == 1 and ":=" not in text]:
            yield name, once[0], node.end_lineno - node.lineno + 1


def landing():
    started = time.process_time()
    modules = list(map(importlib.import_module, LARGE))
    importing = time.process_time() - started
    changes, lines = {}, 0
    for module in modules:
        for name, old, length in list(longest_functions(module))[: EDITS // len(LARGE)]:
            changes[f"{module.__name__}:{name}"] = Edit(old, f"same({old})", {"same": bool})
            lines += length
    assert len(changes) == EDITS, len(changes)
    started = time.process_time()
    landed(engine_for(changes, "vllm"))
    seconds = time.process_time() - started
    size = sum(len(inspect.getsourcelines(module)[0]) for module in modules)
    print(
        f"{EDITS} edits in functions of {lines} lines, in {len(modules)} modules of {size}: "
        f"{seconds:.2f} s, {seconds / importing:.1%} of the {importing:.1f} s that importing took"
    )
    return seconds < 1


if __name__ == "__main__":
    os.environ.update(LOOPBACK)
    fast = landing()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not (per_call(scratch) and fast))
