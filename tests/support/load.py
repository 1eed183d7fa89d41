"""Streaming clients that check every token, and hang up on some of their requests."""

import asyncio
import json
import random
import re
import time
from collections import Counter

import httpx

CLIENTS = 64
LONGEST = 48
"""Of prompts, and of answers."""

# Too few blocks for a third of the clients, so the scheduler must preempt.
CRAMPED = ("--dtype=float32", "--block-size=16", "--num-gpu-blocks-override=80")
CRAMPED += ("--max-model-len=256",)


def questions(reference, count):
    """Prompts with transformers' answers, cut short where rounding could change the choice."""
    draw, found = random.Random(0), []
    for _ in range(count):
        prompt = draw.choices(range(100, 500), k=draw.randint(1, LONGEST))
        (answer,) = reference.greedy([prompt], LONGEST)
        best = reference.logits(prompt + answer)[len(prompt) - 1 : -1].topk(2).values
        ties = [step for step, (first, second) in enumerate(best) if first - second < 1e-3]
        found.append((prompt, answer[: min(ties, default=LONGEST)]))
    return [(prompt, answer) for prompt, answer in found if answer]


def run(url, questions, seconds):
    """Counts the requests by outcome: right, cancelled, wrong, or lost with the cause."""
    outcomes, end = Counter(), time.monotonic() + seconds

    async def client(draw):
        # Without certificates, which plain HTTP has no use for, and which take long to load.
        options = dict(base_url=url, timeout=300, trust_env=False, verify=False)
        async with httpx.AsyncClient(**options) as http:
            while True:
                prompt, answer = draw.choice(questions)
                expected = answer[: draw.randint(1, LONGEST)]
                patience = draw.randrange(len(expected)) if draw.random() < 0.25 else None
                outcomes[await _ask(http, prompt, expected, patience)] += 1
                if time.monotonic() > end:
                    return

    async def everyone():
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(CLIENTS)))

    asyncio.run(everyone())
    return outcomes


async def _ask(http, prompt, expected, patience):
    body = dict(prompt=prompt, max_tokens=len(expected), temperature=0, ignore_eos=True)
    body |= dict(stream=True, return_token_ids=True)
    tokens = []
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
                    tokens += event["choices"][0]["token_ids"]
                    if tokens != expected[: len(tokens)]:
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
