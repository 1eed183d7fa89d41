"""The share of vLLM's start-up that our patches take. Run it with a Python that has vLLM.

vLLM cannot start on the CPU without them, so there is no unpatched run to subtract. Instead the
stack is sampled from the first import until the engine is ready, all in one process. A sample
is ours if its innermost frame outside the standard library belongs to patchkit, to our
declarations or to wrapt, or if any frame belongs to structlog, which imports rich where that is
installed. Those imports therefore count against us.
"""

import os
import signal
import sys
import time
from collections import Counter

from vllm_fl.settings import LOOPBACK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.02
OURS = {"patchkit", "vllm_fl_patches", "wrapt"}
NEUTRAL = {*sys.stdlib_module_names, "packaging", ""}

spent: Counter[bool] = Counter()
last = time.thread_time()


def sample(signum, frame):
    global last
    packages = []
    while frame:
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    innermost = next((package for package in packages if package not in NEUTRAL), "")
    now = time.thread_time()
    spent[innermost in OURS or "structlog" in packages] += now - last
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
    if ours / total > TARGET:
        sys.exit(f"the patches took more than {TARGET:.0%} of start-up")
