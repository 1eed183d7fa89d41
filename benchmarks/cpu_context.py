"""A decode step's time and memory on the CPU, at 500 and 5,000 tokens of context.

Run it with a Python that has vLLM. Linear growth allows ten times of each. Memory is the most that
torch holds during one step beyond the weights and the KV cache, which is allocated at the start.
"""

import itertools
import os
import random
import statistics
import time

from vllm_fl.settings import LOOPBACK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 32


def measure(engine, context):
    import torch
    from vllm import SamplingParams

    prompt = random.Random(context).choices(range(100, 40_000), k=context)
    params = SamplingParams(temperature=0, max_tokens=STEPS + 8, ignore_eos=True)
    engine.add_request(str(context), {"prompt_token_ids": prompt}, params)
    while not engine.step():  # the prefill
        pass
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    with torch.profiler.profile(profile_memory=True) as profile:
        engine.step()
    while engine.has_unfinished_requests():
        engine.step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    return statistics.median(times) * 1000, max(held) / 2**20


if __name__ == "__main__":
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")
    from vllm import LLM

    engine = LLM(MODEL, dtype="float32").llm_engine
    short, long = measure(engine, 500), measure(engine, 5000)
    print("| A decode step's | At 500 | At 5,000 | Ratio |\n|---|---|---|---|")
    for name, few, many in zip(("Time, ms", "Memory, MiB"), short, long, strict=True):
        print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.1f} |")
