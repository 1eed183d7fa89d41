"""Real vLLM engines, forked from the test process so that vLLM is imported only once."""

import ctypes
import gc
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from vllm import LLM, SamplingParams

from support import slow_scheduler
from vllm_fl.devices import cuda
from vllm_fl.devices.cpu import jit
from vllm_fl.probes.engines import generate, preload

PROBE = "support.probe.Probe"


def forking():
    """Importing vLLM 0.35 asks for CUDA, after which it would spawn workers, at 15 s each."""
    # A child would wait for ever on the OpenMP threads that an earlier test has left here.
    ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(2)
    return nullcontext() if cuda.has_gpu() else patch("torch.cuda._is_in_bad_fork", lambda: False)


@contextmanager
def running(model, **options):
    preload(model)
    jit.lack()  # loads numba once, and not in each engine
    defaults = dict(dtype="float32", worker_extension_cls=PROBE, disable_log_stats=False)
    gc.freeze()  # vLLM collects a dozen times as it starts, for a second each
    with slow_scheduler.installed():  # to the end, for an engine core in this process
        with forking():
            llm = LLM(model, **(defaults | options))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            gc.unfreeze()


def running_tiny(model, **options):
    return running(model, skip_tokenizer_init=True, **options)


def greedy(llm, prompts, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return [list(output.outputs[0].token_ids) for output in generate(llm, prompts, params)]


def cached_tokens(llm, prompt):
    """Not from the metrics: vLLM drops the statistics of a step that has no output."""
    (request,) = generate(llm, [prompt], SamplingParams(max_tokens=1, detokenize=False))
    return request.num_cached_tokens


def metric(llm, name):
    return sum(m.value for m in llm.get_metrics() if m.name == name)
