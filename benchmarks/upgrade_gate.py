"""``patchkit check`` beside ``from vllm import LLM``. Run it with a Python that has vLLM.

It makes 50 patches, each replacing a method in another file of the installed release, and locks
them. Releases come from the configured index and are cached before anything is timed. Commands
take turns, and each keeps its best round of CPU time.
"""

import ast
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from patchkit._static.files.trees import module_name
from patchkit._static.sources import find_releases
from vllm_fl.settings import LOOPBACK

PATCHES, ROUNDS = 50, 3
FOLDERS = ("vllm/v1", "vllm/model_executor/layers", "vllm/distributed", "vllm/config")
TEN_RELEASES = [f"vllm==0.{minor}.0" for minor in range(14, 24)]
QUIET = LOOPBACK | {"VLLM_FL_PLATFORM": "off"}

# What the engine pays at start-up to learn that 50 installed bodies are the reviewed ones.
DRIFT = """
import ast, hashlib, inspect, json, time
from bench_patches import PATCHES
start = time.process_time()
from patchkit._runtime.applying.checks import check_drift
assert not any(check_drift(PATCHES, patch) for patch in PATCHES)
print(time.process_time() - start)
"""


def plain_methods(source):
    for cls in ast.parse(source).body:
        for method in cls.body if isinstance(cls, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef) and not method.decorator_list:
                yield cls.name, method


def write_plugin(folder, requirement):
    """Each replacement is the method itself, so it reads as much from ``self`` as a real one."""
    rng, declarations, functions = random.Random(0), [], []
    [release] = find_releases([requirement], "vllm", print)
    with release.open() as tree:
        paths = [path for inner in FOLDERS for path in tree.python_files(inner)]
        for path in rng.sample(paths, len(paths)):
            if len(functions) < PATCHES and (methods := list(plain_methods(tree.read(path)))):
                cls, method = rng.choice(methods)
                target, name = f"{module_name(path)}:{cls}.{method.name}", f"new{len(functions)}"
                method.name = name
                functions.append(ast.unparse(method))
                change = f"Replace(Ref('bench_plugin:{name}'))"
                declarations.append(
                    f"Patch(id={name!r}, target={target!r}, change={change}, why='x')"
                )
    (folder / "bench_plugin.py").write_text("\n".join(functions))
    (folder / "bench_patches.py").write_text(
        "from patchkit import *\n"
        f"PATCHES = PatchSet(name='bench', host='vllm', lock={str(folder / 'bench.lock')!r},"
        f" patches=[{', '.join(declarations)}])"
    )


def measure(*arguments):
    """CPU seconds, wall seconds and peak megabytes of one Python process."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    # Status 1 stands for findings, which other releases are bound to give.
    assert os.waitstatus_to_exitcode(status) in ((0, 1) if "patchkit" in arguments else (0,))
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024


def patchkit(command, *sources):
    return "-m", "patchkit", command, "--set", "bench_patches:PATCHES", "--against", *sources


def best_of_turns(*commands):
    rounds = [[measure(*command) for command in commands] for _ in range(ROUNDS)]
    return [min(turns) for turns in zip(*rounds, strict=True)]


def show(label, figures):
    print("{:34}{:6.2f} s CPU {:6.2f} s wall {:5.0f} MB".format(label, *figures))


def main():
    installed = f"vllm=={version('vllm')}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QUIET, PYTHONPATH=folder)
        write_plugin(Path(folder), installed)
        find_releases(TEN_RELEASES, "vllm", print)
        measure(*patchkit("lock", installed, *TEN_RELEASES))

        check, importing = best_of_turns(
            patchkit("check", installed), ("-c", "from vllm import LLM")
        )
        show(f"check, {installed}", check)
        show("from vllm import LLM", importing)
        print(f"check / import: {check[0] / importing[0]:.2f}")

        singles = [patchkit("check", release) for release in TEN_RELEASES]
        together, *alone = best_of_turns(patchkit("check", *TEN_RELEASES), *singles)
        mean = [sum(column) / len(alone) for column in zip(*alone, strict=True)]
        show("check, ten releases", together)
        show("check, one of them on average", mean)
        print(f"ten / one: {together[0] / mean[0]:.1f}")

        command = [sys.executable, "-c", DRIFT]
        drift = min(float(subprocess.check_output(command)) for _ in range(ROUNDS))
        print(f"the engine's drift check: {drift * 1000:.0f} ms CPU")


if __name__ == "__main__":
    main()
