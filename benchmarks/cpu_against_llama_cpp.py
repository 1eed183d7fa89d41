"""Tokens per second on the CPU, beside llama.cpp. Run it with a Python that has vLLM.

    pip install gguf --no-binary llama-cpp-python llama-cpp-python   # builds for this processor
    python benchmarks/cpu_against_llama_cpp.py [--sizes 135M 360M] [--formats bf16 w8a8 w4a16]

Both run SmolLM2 on the same number of threads, and take turns. Each round has new prompts, and each
side's best round counts. A batch's requests have 32 tokens in and 64 out, and the rate is of output
tokens, with the prompt timed too. `prefill` is one prompt of 1,024 tokens, and counts those.

`bf16` gives both the checkpoint's own weights. `w8a8` stands beside Q8_0, and `w4a16` beside Q4_0;
those round differently, so their tokens need not agree.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from cpu_speed import timed, with_vllm

from vllm_fl.settings import LOOPBACK

GGUF_TYPES = dict(bf16="BF16", w8a8="Q8_0", w4a16="Q4_0")
PREFILL = 1024


def bandwidth():
    """The bytes a second that torch's threads read from a tensor that no cache holds."""
    import torch

    values, seconds = torch.ones(2**28), []
    for _ in range(5):
        start = time.perf_counter()
        values.sum()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / min(seconds)


def checkpoint_as(form, plain, folder):
    from support.quantized import PROJECTIONS, W8A8, compress, copy_config

    if form == "bf16":
        return plain
    group = W8A8 if form == "w8a8" else dict(weights=dict(num_bits=4, group_size=32))
    groups = [dict(targets=["Linear"], **group)]
    compress(copy_config(plain, folder), folder, groups, ["lm_head"], PROJECTIONS)
    return str(folder)


def compare(sides, load, rounds, draw):
    """Each side's best rate, and how many requests gave the same tokens on both."""
    shapes = [(PREFILL, 1)] if load == "prefill" else [(32, 64)] * int(load)
    best, same = [0.0, 0.0], []
    for _ in range(rounds):
        requests = [(draw.sample(range(100, 40_000), size), count) for size, count in shapes]
        rates, outputs = zip(*(timed(side, requests) for side in sides), strict=True)
        best = list(map(max, best, rates))
        same += map(list.__eq__, *outputs)
    ours, theirs = (rate * (PREFILL if load == "prefill" else 1) for rate in best)
    return f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {sum(same)} of {len(same)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--formats", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--loads", nargs="+", default=["1", "16", "64", "prefill"])
    parser.add_argument("--dtype", default="auto", help="vLLM's --dtype")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(LOOPBACK, VLLM_LOGGING_LEVEL="WARNING", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    import _llama_cpp
    import llama_cpp
    import torch
    import vllm

    from support import models
    from vllm_fl.devices.cpu import host

    threads = int(os.environ.get("OMP_NUM_THREADS") or host.cores())
    torch.set_num_threads(threads)
    print(f"vllm {vllm.__version__}, llama-cpp-python {llama_cpp.__version__}")
    print(f"{threads} threads of {host.processor()}, reading {bandwidth() / 1e9:.1f} GB/s\n")
    print("| Model | Load | Tokens/s | llama.cpp | Ratio | Same tokens |\n" + "|---" * 6 + "|")
    draw = random.Random(0)
    for size in args.sizes:
        plain = models.published(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        for form in args.formats:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                llm = vllm.LLM(checkpoint_as(form, plain, folder / "ours"), dtype=args.dtype)
                peer = _llama_cpp.Model(plain, folder / "model.gguf", GGUF_TYPES[form], threads)
                with closing(peer):
                    sides = partial(with_vllm, llm), peer.generate
                    for side in sides:
                        side([([5] * 8, 4)] * 2)
                    for load in args.loads:
                        cells = compare(sides, load, args.rounds, draw)
                        print(f"| {size}, {form} | {load} | {cells} |", flush=True)
                llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
