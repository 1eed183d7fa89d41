"""The share of vLLM's start-up that our patches take. Run it with a Python that has vLLM.

vLLM cannot start on the CPU without them, so there is no unpatched run to subtract. Instead the
stack is sampled from the first import until the engine is ready, all in one process. A sample
is ours if its innermost frame outside the standard library belongs to patchkit, to our
declarations, or to wrapt or structlog, whose imports therefore count against us.
"""

import os
import signal
import sys
import time
from collections import Counter

from _loopback import LOOPBACK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {"patchkit", "vllm_fl_patches", "wrapt", "structlog"}
NEUTRAL = {*sys.stdlib_module_names, "packaging", ""}

spent: Counter[bool] = Counter()
last = time.thread_time()


def sample(signum, frame):
    global last
    while frame and (package := frame.f_globals.get("__name__", "").partition(".")[0]) in NEUTRAL:
        frame = frame.f_back
    now = time.thread_time()
    spent[package in OURS] += now - last
    last = now


if __name__ == "__main__":
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    import vllm

    llm = vllm.LLM(MODEL)
    signal.setitimer(signal.ITIMER_PROF, 0)
    ours, total = spent[True], spent.total()
    print(f"vllm {vllm.__version__}: {ours:.3f} s of {total:.1f} s CPU time, {ours / total:.2%}")
