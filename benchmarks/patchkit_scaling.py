"""How the cost of declaring and landing grows from 100 patches to 1,000.

Each measurement is the CPU time of a fresh process, after one patch has paid for the imports that
patchkit makes on first use. The host has ten functions to a module; half of the patches wrap and
half replace. For lazy landing, the time of importing the same modules unpatched is subtracted.
"""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, PER_MODULE, SIZES = 7, 10, (100, 1000)


def write_host(root):
    functions = "".join(f"def f{n}(a, b=2): return a\n" for n in range(PER_MODULE))
    for package in ("host", "control", "plugin"):
        (root / package).mkdir()
        (root / package / "__init__.py").touch()
        for name in ["warm", *(f"m{n}" for n in range(max(SIZES) // PER_MODULE))]:
            (root / package / f"{name}.py").write_text(functions)


def hook(original, *args, **kwargs):
    return original(*args, **kwargs)


def land(modules, is_lazy):
    from patchkit import Engine, Patch, PatchSet, Replace, Wrap

    def timed_imports(package):
        started = time.process_time()
        for module in modules:
            importlib.import_module(f"{package}.{module}")
        return time.process_time() - started

    timed_imports("plugin")
    unpatched = timed_imports("control")
    if not is_lazy:
        timed_imports("host")
    started = time.process_time()
    patches = [
        Patch(
            id=f"{module}.f{n}",
            target=f"host.{module}:f{n}",
            change=Wrap(hook) if n % 2 else Replace(vars(sys.modules[f"plugin.{module}"])[f"f{n}"]),
            versions=">=1",
            why="Measured.",
        )
        for module in modules
        for n in range(PER_MODULE)
    ]
    engine = Engine(PatchSet(name="bench", host="host", patches=patches), host_version="1.0")
    engine.apply()
    if is_lazy:
        timed_imports("host")
    elapsed = time.process_time() - started - (unpatched if is_lazy else 0)
    assert all(outcome.status == "applied" for outcome in engine.report())
    return elapsed


def measure(root, size, mode):
    command = [sys.executable, __file__, root, str(size), mode]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    with tempfile.TemporaryDirectory() as root:
        write_host(Path(root))
        for mode in ("eager", "lazy"):
            rounds = [[measure(root, size, mode) for size in SIZES] for _ in range(ROUNDS + 1)]
            # The first round compiles the host's bytecode.
            small, large = map(min, zip(*rounds[1:], strict=True))
            print(
                f"{mode:6}{SIZES[0]} patches {small * 1e3:.1f} ms, "
                f"{SIZES[1]} patches {large * 1e3:.1f} ms, ratio {large / small:.1f}"
            )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        root, size, mode = sys.argv[1:]
        sys.path.insert(0, root)
        land(["warm"], mode == "lazy")
        print(land([f"m{n}" for n in range(int(size) // PER_MODULE)], mode == "lazy"))
