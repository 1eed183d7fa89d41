"""``patchkit list`` beside ``from vllm import LLM``. Run it with a Python that has vLLM.

The two take turns, and each keeps its best round.
"""

import os
import resource
import subprocess
import sys
import time
from importlib.metadata import version

from vllm_fl.settings import LOOPBACK

ROUNDS = 3
COMMANDS = {
    "patchkit list": [sys.executable, "-m", "patchkit", "list"],
    "from vllm import LLM": [sys.executable, "-c", "from vllm import LLM"],
}
QUIET = LOOPBACK | {"VLLM_FL_PLATFORM": "off"}


def clocks():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), children.ru_utime + children.ru_stime


def measure(command, **variables):
    before = clocks()
    subprocess.run(command, env={**os.environ, **variables}, check=True, capture_output=True)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def main():
    listing, importing = COMMANDS.values()
    # vLLM is timed without the plugin, so that none of our own cost counts in our favour.
    rounds = [(measure(listing), measure(importing, **QUIET)) for _ in range(ROUNDS)]
    print(f"vllm {version('vllm')}")
    for index, clock in enumerate(("wall", "CPU")):
        ours, theirs = (min(pair[side][index] for pair in rounds) for side in (0, 1))
        times = ", ".join(
            f"{name} {s:.3f} s" for name, s in zip(COMMANDS, (ours, theirs), strict=True)
        )
        print(f"{clock:5}{times}, ratio 1/{theirs / ours:.0f}")


if __name__ == "__main__":
    main()
