"""Ten minutes of 64 streaming clients on a real server. Run it with a Python that has vLLM.

    python benchmarks/soak.py [--seconds N] [--hybrid]

A quarter of the requests are cancelled, and the KV cache is so small that others are preempted.
Every token and its log probability are compared with transformers'. Memory is the resident size of
the server's processes. The model is SmolLM2; with --hybrid, a tiny Qwen3-Next with LoRA adapters.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import _support  # noqa: F401

from support import load, models
from support.server import family, serving
from vllm_fl.settings import LOOPBACK


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--hybrid", action="store_true")
    options = parser.parse_args()
    if options.seconds < 10:
        parser.error("it takes at least 10 seconds")
    os.environ.update(LOOPBACK)
    with tempfile.TemporaryDirectory() as folder:
        if options.hybrid:
            model, flags, questions = load.hybrid_with_adapters(Path(folder), 12)
        else:
            model, flags = models.published(models.SMOLLM), load.CRAMPED
            questions = load.questions(models.Reference(model), 24)
        return soak(model, flags, questions, options.seconds, Path(folder, "log"))


def soak(model, flags, questions, seconds, log):
    with serving(model, *flags, log=log) as http, ThreadPoolExecutor() as pool:
        clients, sizes = pool.submit(load.run, http.base_url, questions, seconds), []
        while not clients.done():
            sizes.append(sum(process.memory_info().rss for process in family(http.process)))
            time.sleep(1)
        outcomes, drained = clients.result(), load.drains(http)
        preemptions = load.metric(http, "num_preemptions_total")
        cached = load.metric(http, "prefix_cache_hits_total")

    step = max(1, len(sizes) // 10)
    tenths = [statistics.median(sizes[n * step :][:step]) / 2**20 for n in range(10)]
    print(f"Requests: {dict(outcomes)}; {preemptions:.0f} preemptions; drained: {drained}")
    print(f"Tokens from the prefix cache: {cached:.0f}")
    print(f"MiB in each tenth of the time: {', '.join(f'{size:.0f}' for size in tenths)}")
    print(f"The last tenth over the second: {tenths[-1] / tenths[1]:.3f}")
    return set(outcomes) != {"right", "cancelled"} or not drained or not preemptions


if __name__ == "__main__":
    sys.exit(main())
