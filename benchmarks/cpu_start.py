"""Seconds from `scripts/serve` to its first token, and the memory that its engine then holds.

    python benchmarks/cpu_start.py [MODEL] [--rounds N]

Run it with a Python that has vLLM. The first start fills the caches, and is not counted. Each
round also imports vLLM's server and worker in a bare process, which no start can do without.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from vllm.utils.network_utils import get_open_port

from vllm_fl.settings import LOOPBACK

SERVE = Path(__file__).parents[1] / "scripts" / "serve"
IMPORTS = "import vllm.entrypoints.cli.serve, vllm.v1.worker.gpu_worker"
QUIET = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def gibibytes(pid):
    """A process's private memory, and its mapped files."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / 2**30, memory.shared / 2**30


def serve(model):
    port, start = get_open_port(), time.perf_counter()
    url, request = f"http://127.0.0.1:{port}/v1/completions", dict(prompt="Hi", max_tokens=1)
    with subprocess.Popen([SERVE, model, "--port", str(port)], **QUIET) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    httpx.post(url, json=request, timeout=600, trust_env=False).raise_for_status()
                    seconds, children = time.perf_counter() - start, psutil.Process(server.pid)
                    return seconds, *max(gibibytes(each.pid) for each in children.children())
                time.sleep(0.2)
        finally:
            server.terminate()
    sys.exit(f"scripts/serve {model} ended with status {server.returncode}")


def import_only():
    start = time.perf_counter()
    code = f"{IMPORTS}; print('imported', flush=True); input()"
    pipes = QUIET | dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        next(line for line in process.stdout if line == b"imported\n")
        return time.perf_counter() - start, *gibibytes(process.pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    os.environ.update(LOOPBACK)
    serve(args.model)
    rounds = [(serve(args.model), import_only()) for _ in range(args.rounds)]
    served, imported = map(min, zip(*rounds, strict=True))
    print("| | Seconds | Private GiB | Mapped GiB |\n" + "|---" * 4 + "|")
    for name, row in [("Serving", served), ("Importing", imported)]:
        print(f"| {name} | {row[0]:.1f} | {row[1]:.2f} | {row[2]:.2f} |")
    print(f"| Ratio | {served[0] / imported[0]:.1f} | | |")


if __name__ == "__main__":
    main()
