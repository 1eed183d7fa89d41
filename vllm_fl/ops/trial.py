"""Kernel trials: compares a kernel with the reference on sample inputs, and times it."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vllm_fl.ops import aten_trial, backends
from vllm_fl.ops.attention import trial as attention_trial
from vllm_fl.ops.kernel import Mode, Spec
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.ops.samples import TOLERANCE, Samples, laid_out, mismatch

TIMED_TOKENS = (2, 32, 512)
_TRIED_TOKENS = (1, 19)
_TRIED_COUNTS = (1, 2, 19, 70)
_CHANGES_METHOD = ("linear", "causal_conv1d", "gated_delta_rule", "state_space_scan")
# Token counts that reveal recompilation. They are new to the kernel, but alike in all that it may
# fairly specialise on: odd, and between the same powers of two. They descend, so that the allocator
# can reuse their memory.
COLD_TOKENS = (31, 29, 27, 25)
_STALL = 1000.0  # microseconds; loading a Triton kernel from its disk cache already takes more
_WANT = (torch.OutOfMemoryError, MemoryError, OSError)
_CALLS, _ROUNDS = 10, 7
_REFERENCE = f"{backends.__name__}.reference"


@dataclass(frozen=True)
class Trial:
    """One kernel to test on one ``Spec``.

    It pickles, so that a device can run it in another process.
    """

    spec: Spec
    module: str
    """The back end's module."""

    device: str
    mode: Mode | None
    """The mode to time the kernel in, or ``None`` for no timing."""

    def __call__(self) -> TrialResult:
        return run(self)


@dataclass(frozen=True)
class TrialResult:
    """The result of a trial: what went wrong, or else the kernel's speed."""

    problem: str | None = None
    microseconds: float | None = None
    """Per call: the geometric mean over ``TIMED_TOKENS``."""

    lasting: bool = True
    """Whether to cache it. False for a problem such as a lack of memory."""

    strikes: int = 1
    """How often the problem has been seen, which decides how long it stays cached."""

    stall: float | None = None
    """Microseconds lost at each new token count, by a kernel that compiles for each."""


def run(trial: Trial) -> TrialResult:
    """Run a trial. An exception becomes the result's ``problem``."""
    try:
        with torch.inference_mode():
            if trial.spec.op == aten_trial.OP:
                return TrialResult(aten_trial.disagreement(trial.spec, torch.device(trial.device)))
            if trial.spec.op not in OPERATORS:  # a device's own check
                check = importlib.import_module(trial.module).disagreement
                return TrialResult(check(trial.spec, torch.device(trial.device)))
            if trial.module != _REFERENCE and (problem := _disagreement(trial)):
                return TrialResult(problem)
            if trial.mode is None:
                return TrialResult()
            microseconds = statistics.geometric_mean(timings(trial))
            return TrialResult(microseconds=microseconds, stall=_stall(trial))
    except Exception as error:
        return failure(error, trial.device)


def failure(error: Exception, device: str) -> TrialResult:
    """Return the result for an exception.

    It is retried on the next start unless it broke the device.
    """
    first_line = str(error).strip().partition("\n")[0]
    problem = f"raised {type(error).__name__}: {first_line}"
    if isinstance(error, _WANT) or "out of memory" in str(error).lower():
        return TrialResult(problem, lasting=False)
    try:
        torch.get_device_module(torch.device(device)).synchronize()
    except Exception:
        return TrialResult(problem, strikes=2)  # trying it again may cost a start
    return TrialResult(problem, strikes=0)


def _disagreement(trial: Trial) -> str | None:
    spec, device = trial.spec, torch.device(trial.device)
    kernel = backends.kernels(trial.module)[spec.op]
    if kernel.disagreement:
        return kernel.disagreement(spec, device)
    if spec.op == "attention":
        return attention_trial.disagreement(kernel.function, spec, device)
    if spec.op == "latent_attention":
        return attention_trial.latent_disagreement(kernel.function, spec, device)
    samples = Samples(spec, device)
    for tokens in _TRIED_COUNTS if spec.op in _CHANGES_METHOD else _TRIED_TOKENS:
        args = samples(tokens)
        # The reference goes first, since a kernel may overwrite its arguments.
        expected = comparable(spec, backends.kernels(_REFERENCE)[spec.op].function(*args))
        found = comparable(spec, kernel.function(*laid_out(kernel, spec, args)))
        for ours, theirs in zip(expected, found, strict=True):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                return f"gave {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}"
            if problem := mismatch(theirs, ours, TOLERANCE[spec.dtype]):
                return problem
    return None


def comparable(spec: Spec, results: Any) -> list[torch.Tensor]:
    """Return a kernel's results on the CPU, in a form that all right kernels agree on."""
    found = [t.cpu() for t in (results if isinstance(results, tuple | list) else [results])]
    if spec.op in ("topk_routing", "grouped_topk"):  # experts may come in any order
        weights, ids = found
        return [weights.new_zeros(len(ids), spec["experts"]).scatter_(1, ids.long(), weights)]
    return found


def timings(trial: Trial, eager: Callable[..., Any] | None = None) -> list[float]:
    """Return microseconds per call for each of ``TIMED_TOKENS``, of ``eager`` if that is given."""
    assert trial.mode is not None
    device = torch.device(trial.device)
    function = backends.kernels(trial.module)[trial.spec.op].function
    compiled = (
        trial.mode.compiled
        and backends.is_reference(trial.module)
        and OPERATORS[trial.spec.op].inlined
    )
    if compiled:
        torch._dynamo.reset_code(function.__code__)  # each shape counts towards a limit
        function = torch.compile(function, fullgraph=True)
    elif eager is not None:
        function = eager
    samples, found = Samples(trial.spec, device), []
    for tokens in TIMED_TOKENS:
        args = samples(tokens)
        for arg in args if compiled else ():
            if isinstance(arg, torch.Tensor) and len(arg) == tokens:
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        found.append(_time(function, args, device, trial.mode.graphs))
    return found


def _stall(trial: Trial) -> float | None:
    """Return the extra time of the first call at each new token count, if the kernel recompiles."""
    device = torch.device(trial.device)
    function = backends.kernels(trial.module)[trial.spec.op].function
    samples, stalls = Samples(trial.spec, device), []
    for tokens in COLD_TOKENS:
        call = partial(function, *samples(tokens))
        first, second = _seconds(call, device), _seconds(call, device)
        stalls.append((first - second) * 1e6)
        if stalls[-1] < max(_STALL, second * 1e6):
            return None
    return min(stalls)


def _time(
    function: Callable[..., Any], args: tuple[Any, ...], device: torch.device, in_graph: bool
) -> float:
    def calls() -> None:
        for _ in range(_CALLS):
            function(*args)

    calls()
    work, repeats = calls, 1
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        work, repeats = graph.replay, 10  # enough to hide the launch of the graph itself
    best = min(_seconds(work, device, repeats) for _ in range(_ROUNDS))
    return best / (_CALLS * repeats) * 1e6


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return time.perf_counter() - start
