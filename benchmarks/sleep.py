"""Ten rounds of an RL trainer's loop, beside an engine that sleeps. Run it with a vLLM Python.

    python benchmarks/sleep.py [--model NAME] [--level 1|2] [--rounds N]

Each round generates, sleeps, takes a step of policy gradient in transformers, wakes the weights,
sends the new ones, and wakes the cache. Memory is the resident size of the engine's process.
"""

import argparse
import os
import statistics
import sys
import time

import _support  # noqa: F401

from vllm_fl.settings import LOOPBACK

os.environ.update(LOOPBACK)

from support import engines, logprob_checks, models, sleep_helpers
from vllm_fl.weight_transfer import IPCSender

FLAT = 1.05


def timed(function, **arguments):
    start = time.perf_counter()
    function(**arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default SmolLM2")
    parser.add_argument("--level", type=int, choices=(1, 2), default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("it takes two rounds to compare them")
    options.model = options.model or models.published(models.SMOLLM)
    settings = dict(
        weight_transfer_config={"backend": "ipc"}, max_model_len=512, **sleep_helpers.EXTENSION
    )
    rows, sleeps, wakes = [], [], []
    with engines.running(options.model, **settings) as llm, IPCSender(llm) as sender:
        trainer, found = sleep_helpers.Trainer(options.model), sleep_helpers.answers(llm)
        for _ in range(options.rounds):
            awake = sleep_helpers.held(llm)
            sleeps.append(timed(llm.sleep, level=options.level))
            asleep = sleep_helpers.held(llm)
            trainer.learn(found, rate=0.002)
            moved = logprob_checks.errors(found, trainer.logits).max().item()
            waking = timed(llm.wake_up, tags=["weights"])
            sender.send(trainer.model.state_dict())
            wakes.append(waking + timed(llm.wake_up, tags=["kv_cache"]))
            found = sleep_helpers.answers(llm)
            rows.append(
                (awake, asleep, moved, logprob_checks.errors(found, trainer.logits).max().item())
            )

    print("| Round | MiB awake | MiB asleep | The step moved a log probability by | Error after |")
    for number, row in enumerate(rows, 1):
        print("| {} | {:.0f} | {:.0f} | {:.2g} | {:.1g} |".format(number, *row))
    awake, asleep, moved, errors = zip(*rows, strict=True)
    growth = [sizes[-1] / sizes[1] for sizes in (awake, asleep)]
    print("The last round over the second: {:.3f} awake, {:.3f} asleep".format(*growth))
    print(f"Median seconds: {statistics.median(sleeps):.2f} to sleep, ", end="")
    print(f"{statistics.median(wakes):.2f} to wake")
    return max(growth) > FLAT or max(errors) > 1e-3 or min(moved) < 1e-2


if __name__ == "__main__":
    sys.exit(main())
