"""Tokens per second on the CPU, beside transformers.generate. Run it with a Python that has vLLM.

    python benchmarks/cpu_speed.py [--rounds N] [--loads 1 16 mixed w8a8 ngram]

Both run SmolLM2 in float32 on the same number of threads, and take turns. Each round has new
prompts, so the prefix cache never helps, and each side's best round counts. transformers must pad
the mixed load, so it gets the better of one batch and batches of 16. Only wanted tokens count.

Two loads put a second engine of ours beside the first: `w8a8` serves one request from a W8A8
checkpoint, and `ngram` drafts from the prompt while it copies a text. The prompt is timed too.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import _support  # noqa: F401

from vllm_fl.settings import LOOPBACK

NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=2, prompt_lookup_max=4)
SENTENCES = [
    "The harbour freezes in January, and the ferries wait on the slipway until the ice breaks up.",
    "A baker on the corner opens at five, long before the first tram rattles down the hill.",
    "Most of the houses were built of timber after the great fire, and are painted red or yellow.",
    "In summer the market sells berries, smoked fish and new potatoes from the islands.",
    "The library keeps its oldest maps in a cool room under the stairs.",
    "Visitors who climb the church tower can count eleven lighthouses on a clear evening.",
]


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


def random_requests(name, draw):
    return [(draw.sample(range(100, 40_000), p), n) for p, n in load(name)]


def copying_requests(tokenizer, draw):
    """The answer is begun for it, since so small a model does not always do as it is told."""
    text = " ".join(draw.sample(SENTENCES, len(SENTENCES)))
    asked = [{"role": "user", "content": f"Repeat this text word for word.\n\n{text}"}]
    chat = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    return [(tokenizer.encode(chat + " ".join(text.split()[:3])), 96)]


def timed(generate, requests):
    start = time.perf_counter()
    outputs = generate(requests)
    return sum(map(len, outputs)) / (time.perf_counter() - start), outputs


def compare(name, ours, others, beside, rounds):
    rates, other_rates, same = [], [], []
    for requests in rounds:
        rate, found = timed(ours, requests)
        rates.append(rate)
        for other in others:
            rate, expected = timed(other, requests)
            other_rates.append(rate)
        same += map(list.__eq__, found, expected)
        print(f"{name}, so far: {max(rates):.1f} and {max(other_rates):.1f}", file=sys.stderr)
    best, other = max(rates), max(other_rates)
    cells = f"{best:.1f} | {beside}, {other:.1f} | {best / other:.2f}"
    print(f"| {name} | {cells} | {sum(same)} of {len(same)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loads", nargs="+", default=["1", "16", "mixed", "w8a8", "ngram"])
    args = parser.parse_args()
    os.environ.update(LOOPBACK, VLLM_LOGGING_LEVEL="WARNING")
    import torch
    import transformers
    import vllm

    from support import models, quantized
    from vllm_fl.devices.cpu import host

    def engine(model, **options):
        generate = partial(with_vllm, vllm.LLM(model, dtype="float32", **options))
        generate([([5] * 8, 4)] * 2)
        return generate

    smollm = models.published(models.SMOLLM)
    plain, variants = engine(smollm), {}
    if "ngram" in args.loads:
        variants["ngram"] = engine(smollm, speculative_config=NGRAM)
    if "w8a8" in args.loads:
        with tempfile.TemporaryDirectory() as folder:
            variants["w8a8"] = engine(quantized.smollm_w8a8(Path(folder)))
    threads = int(os.environ.get("OMP_NUM_THREADS") or host.cores())
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    with_transformers(model, [([5] * 8, 4)] * 2, 2)

    versions = f"vllm {vllm.__version__}, transformers {transformers.__version__}"
    print(f"{versions}, {threads} threads of {host.processor()}\n")
    print("| Load | Tokens/s | Beside | Ratio | Same tokens |\n|---|---|---|---|---|")
    draw = random.Random(0)
    for name in args.loads:
        requests = partial(random_requests, "1" if name == "w8a8" else name, draw)
        if name == "ngram":
            tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
            requests = partial(copying_requests, tokenizer, draw)
        rounds = [requests() for _ in range(args.rounds)]
        if name in variants:
            compare(name, variants[name], [plain], "our plain float32", rounds)
        else:
            batches = {len(rounds[0]), min(16, len(rounds[0]))}
            others = [partial(with_transformers, model, batch=batch) for batch in batches]
            compare(name, plain, others, "transformers", rounds)


if __name__ == "__main__":
    main()
