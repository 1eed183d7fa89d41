"""Ten minutes of 64 streaming clients on a real server. Run it with a Python that has vLLM.

    python benchmarks/soak.py [--seconds N]

A quarter of the requests are cancelled, and the KV cache is so small that others are preempted.
Every token is compared with transformers'. Memory is the resident size of the server's processes.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _loopback import LOOPBACK

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import load, models
from support.server import family, serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    os.environ.update(LOOPBACK)
    questions = load.questions(models.Reference(models.SMOLLM), 24)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(models.SMOLLM, *load.CRAMPED, log=Path(folder, "log")) as http,
        ThreadPoolExecutor() as pool,
    ):
        clients, sizes = pool.submit(load.run, http.base_url, questions, seconds), []
        while not clients.done():
            sizes.append(sum(process.memory_info().rss for process in family(http.process)))
            time.sleep(1)
        outcomes, drained = clients.result(), load.drains(http)
        preemptions = load.metric(http, "num_preemptions_total")

    step = len(sizes) // 10
    tenths = [statistics.median(sizes[n * step :][:step]) / 2**20 for n in range(10)]
    print(f"Requests: {dict(outcomes)}; {preemptions:.0f} preemptions; drained: {drained}")
    print(f"MiB in each tenth of the time: {', '.join(f'{size:.0f}' for size in tenths)}")
    print(f"The last tenth over the second: {tenths[-1] / tenths[1]:.3f}")
    return set(outcomes) != {"right", "cancelled"} or not drained or not preemptions


if __name__ == "__main__":
    sys.exit(main())
