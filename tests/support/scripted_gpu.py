"""Stands in for the Python that ``scripts/gpu-check`` drives. ``SCRIPT`` says what goes wrong."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

script, arguments = json.loads(os.environ["SCRIPT"]), sys.argv[1:]
TESTS = [f"tests/vllm_fl/devices/cuda/test_engine.py::test_{name}" for name in ("one", "two")]


def probe():
    facts = dict(card="H100", GiB=80, platform="vllm_fl.devices.cuda.platform.CUDAPlatform")
    Path(arguments[-1]).write_text(json.dumps(facts | script.get("machine", {})))


def operators():
    times = {"reference": 9.0, "flagos": 5.0, "ours": 5.0 * script.get("slower", 1.04)}
    times.pop(script.get("without"), None)
    row = dict(op="rms_norm", mode="eager", microseconds=times, choice="flagos", left_out={})
    if "--json" in arguments:
        _rows.append(Path(arguments[-1]), **row, ratio=times["ours"] / 5.0)


def throughput():
    import throughput

    args, rates = throughput.parse(), {"ours": 100 * script.get("faster", 1.31), "torch": 100}
    row = dict(model=args.models[0], mode="default", batch=1, tokens_per_second=rates)
    if args.rounds:
        _rows.append(args.json, **row, ratio=rates["ours"] / 100)


sys.path.insert(0, "benchmarks")
import _rows  # noqa: E402

if "--collect-only" in arguments:
    print(*script.get("tests", TESTS), "", "2 tests collected", sep="\n")
elif arguments[0].endswith(".py"):
    del sys.argv[0]
    globals()[Path(arguments[0]).stem]()
line = " ".join(arguments)
if script.get("hangs", "\0") in line:
    print("CHILD", subprocess.Popen(["sleep", "600"]).pid, flush=True)
    time.sleep(600)
sys.exit("it broke" if script.get("fails", "\0") in line else 0)
