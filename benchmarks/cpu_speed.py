"""Tokens per second on the CPU, beside transformers.generate. Run it with a Python that has vLLM.

    python benchmarks/cpu_speed.py [--rounds N] [--loads 1 16 mixed]

Both run SmolLM2 in float32 on the same number of threads, and take turns. Each round has new
prompts, so the prefix cache never helps, and each side's best round counts. transformers must pad
the mixed load, so it gets the better of one batch and batches of 16. Only wanted tokens count.
"""

import argparse
import os
import random
import sys
import time

from _loopback import LOOPBACK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name):
    """Each request's prompt length and output length."""
    if name != "mixed":
        return [(32, 64)] * int(name)
    draw = random.Random(0)
    return [(draw.randint(8, 128), draw.randint(8, 128)) for _ in range(64)]


def with_vllm(llm, requests):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests]
    return [list(r.outputs[0].token_ids) for r in llm.generate(prompts, params, use_tqdm=False)]


def with_transformers(model, requests, batch):
    import torch

    found = []
    for start in range(0, len(requests), batch):
        prompts, counts = zip(*requests[start : start + batch], strict=True)
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        output = model.generate(
            ids, attention_mask=(ids != 0).long(), max_new_tokens=max(counts), do_sample=False
        )
        found += [row[width : width + n] for row, n in zip(output.tolist(), counts, strict=True)]
    return found


def timed(generate, *args):
    start = time.perf_counter()
    outputs = generate(*args)
    return sum(map(len, outputs)) / (time.perf_counter() - start), outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loads", nargs="+", default=["1", "16", "mixed"])
    args = parser.parse_args()
    os.environ.update(LOOPBACK, VLLM_LOGGING_LEVEL="WARNING")
    import torch
    import transformers
    import vllm

    from vllm_fl.devices.cpu import host

    threads = int(os.environ.get("OMP_NUM_THREADS") or host.cores())
    llm = vllm.LLM(MODEL, dtype="float32")
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    with_vllm(llm, [([5] * 8, 4)] * 2)
    with_transformers(model, [([5] * 8, 4)] * 2, 2)

    print(f"vllm {vllm.__version__}, transformers {transformers.__version__}, {threads} threads\n")
    print("| Load | Ours | transformers | Ratio | Same tokens |\n|---|---|---|---|---|")
    draw = random.Random(0)
    for name in args.loads:
        ours, theirs, same = [], [], []
        for _ in range(args.rounds):
            requests = [(draw.sample(range(100, 40_000), p), n) for p, n in load(name)]
            rate, found = timed(with_vllm, llm, requests)
            ours.append(rate)
            for batch in {len(requests), min(16, len(requests))}:
                rate, expected = timed(with_transformers, model, requests, batch)
                theirs.append(rate)
            same += map(list.__eq__, found, expected)
            print(f"{name}, so far: {max(ours):.1f} and {max(theirs):.1f}", file=sys.stderr)
        cells = f"{max(ours):.1f} | {max(theirs):.1f} | {max(ours) / max(theirs):.2f}"
        print(f"| {name} | {cells} | {sum(same)} of {len(same)} |", flush=True)


if __name__ == "__main__":
    main()
