"""Streaming clients that check every token and its log probability, and sometimes hang up."""

import asyncio
import json
import random
import re
import time
from collections import Counter
from typing import NamedTuple

import httpx

from support import models, trainers
from vllm_fl.probes import lora

CLIENTS = 64
LONGEST = 48
"""Of prompts, and of answers."""

# Too few blocks for a third of the clients, so the scheduler must preempt.
CRAMPED = ("--dtype=float32", "--block-size=16", "--num-gpu-blocks-override=80")
CRAMPED += ("--max-model-len=256",)


class Question(NamedTuple):
    prompt: list
    answer: list
    logprobs: list
    adapter: str | None


def questions(reference, count, adapter=None, longest=LONGEST):
    """Prompts with transformers' answers, cut short where rounding could change the choice.

    Every adapter gets the same prompts, so that a prefix cache which mixed them up would show.
    """
    draw, found = random.Random(0), []
    for _ in range(count):
        prompt = draw.choices(range(100, 500), k=draw.randint(1, longest))
        (answer,) = reference.greedy([prompt], LONGEST)
        rows = reference.logits(prompt + answer)[len(prompt) - 1 : -1].log_softmax(dim=1)
        best = rows.topk(2).values
        ties = [step for step, (first, second) in enumerate(best) if first - second < 1e-3]
        if answer := answer[: min(ties, default=LONGEST)]:
            found.append(Question(prompt, answer, best[:, 0].tolist(), adapter))
    return found


def hybrid_with_adapters(folder, count):
    """A tiny Qwen3-Next and three adapters for two slots: the model, its flags, and questions."""
    model = models.tiny("qwen3-next", folder / "base")
    trainers.add_tokenizer(model)
    attention = ("q_proj", "v_proj", "o_proj")
    kinds = dict(a=((*attention, "out_proj"), 8), b=(attention, 4), c=(("out_proj",), 16))
    references = {None: models.Reference(model)}
    for seed, (name, kind) in enumerate(kinds.items(), 1):
        references[name] = lora.adapter(model, folder / name, seed, *kind)
    flags = ("--dtype=float32", "--num-gpu-blocks-override=80", "--max-model-len=256")
    flags += ("--max-num-seqs=32", "--enable-lora", "--max-loras=2", "--max-cpu-loras=3")
    flags += ("--lora-modules", *(f"{name}={folder / name}" for name in kinds))
    # Prompts of several blocks, so that states are cached too.
    each = (questions(known, count, name, 4 * LONGEST) for name, known in references.items())
    return model, flags, [question for some in each for question in some]


def run(url, questions, seconds):
    """Counts the requests by outcome: right, cancelled, wrong, or lost with the cause."""
    outcomes, end = Counter(), time.monotonic() + seconds

    async def client(draw):
        # Without certificates, which plain HTTP has no use for, and which take long to load.
        options = dict(base_url=url, timeout=300, trust_env=False, verify=False)
        async with httpx.AsyncClient(**options) as http:
            while True:
                question = draw.choice(questions)
                expected = question.answer[: draw.randint(1, LONGEST)]
                patience = draw.randrange(len(expected)) if draw.random() < 0.25 else None
                outcomes[await _ask(http, question, expected, patience)] += 1
                if time.monotonic() > end:
                    return

    async def everyone():
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(CLIENTS)))

    asyncio.run(everyone())
    return outcomes


async def _ask(http, question, expected, patience):
    body = dict(prompt=question.prompt, max_tokens=len(expected), temperature=0, ignore_eos=True)
    body |= dict(stream=True, return_token_ids=True, logprobs=0, model=question.adapter)
    tokens, logprobs = [], []
    try:
        async with http.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            if patience == 0:
                return "cancelled"
            async for line in response.aiter_lines():
                if line == "data: [DONE]":
                    return "right" if tokens == expected else "lost: it ended early"
                if line.startswith("data: "):
                    if "error" in (event := json.loads(line.removeprefix("data: "))):
                        return f"lost: {event['error']}"
                    (choice,) = event["choices"]
                    tokens += choice["token_ids"]
                    logprobs += choice["logprobs"]["token_logprobs"]
                    known = zip(logprobs, question.logprobs[: len(tokens)], strict=True)
                    is_close = (abs(ours - theirs) <= 1e-3 for ours, theirs in known)
                    if tokens != expected[: len(tokens)] or not all(is_close):
                        return "wrong"
                    if patience is not None and len(tokens) >= patience:
                        return "cancelled"
    except httpx.HTTPError as error:
        return f"lost: {error!r}"
    return "lost: the stream broke off"


def metric(http, name):
    values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", http.get("/metrics").text, re.MULTILINE)
    assert values, f"the server has no metric {name}"
    return sum(map(float, values))


def drains(http):
    """Whether every request, cancelled ones too, gives its place back."""
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    for _ in range(150):
        if not any(metric(http, name) for name in gauges):
            return True
        time.sleep(0.2)
    return False
