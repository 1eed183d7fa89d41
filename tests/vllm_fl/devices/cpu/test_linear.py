"""Whichever GEMM kernel the CPU takes, it is torch's."""

import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support.processes import python
from vllm_fl.devices.cpu import linear
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops import Spec, backends, tuning
from vllm_fl.ops.manager import OpManager
from vllm_fl.ops.operators import Operation

pytestmark = pytest.mark.vllm


def spec_of(rows, columns):
    return Spec.of("linear", torch.float32, rows=rows, columns=columns, bias=False)


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(linear, "_plans", {})


def assert_multiplies(x, weight, bias=None, multiply=linear.linear):
    found = multiply(x, weight, bias)
    torch.testing.assert_close(found, F.linear(x, weight, bias), atol=1e-3, rtol=1e-4)


def operators_in(*args):
    with torch.profiler.profile() as profile:
        linear.linear(*args)
    return {event.name for event in profile.events()} & {"aten::mm", "mkldnn::_linear_pointwise"}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    tokens=st.sampled_from(
        [(), *[(n,) for n in (0, 1, 2, 3, 7, 8, 9, 16, 32, 33, 41)], (1, 5), (2, 40), (2, 140)]
    ),
    shape=st.sampled_from([(4, 16_389), (7, 16_389), (260, 257), (262, 256), (65_536, 1), (8, 8)]),
    strided=st.sampled_from(["", "", "x", "weight"]),
    biased=st.booleans(),
    threads=st.integers(1, 3),
)
def test_every_gemm_kernel_equals_torchs(tokens, shape, strided, biased, threads):
    torch.manual_seed(0)
    x = torch.randn(*tokens, 2 * shape[1])[..., ::2]
    weight = torch.randn(shape[::-1]).T if strided == "weight" else torch.randn(shape)
    torch.set_num_threads(threads)
    try:
        bias = torch.randn(shape[0]) if biased else None
        for name in linear.GEMM_KERNELS.offer(spec_of(*shape)):
            linear.GEMM_KERNELS.follow(spec_of(*shape), (name,) * len(tuning.TOKENS))
            assert_multiplies(x if strided == "x" else x.contiguous(), weight, bias)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("tokens", [1, 8, 64, 100])
def test_unmeasured_our_kernels_take_up_to_64_tokens_anywhere_and_all_on_avx2(tokens):
    is_ours = not operators_in(torch.randn(tokens, 256), torch.randn(256, 256))
    assert is_ours == (tokens <= 64 or torch.backends.cpu.get_cpu_capability() == "AVX2")


def choose(monkeypatch, tmp_path, **gemm_kernels):
    backends.kernels(CPU.vendor_kernels)  # it caches what it loads, so it must see the real ones
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(
        linear.jit,
        "load",
        lambda module, *shape: gemm_kernels.get(module) if shape[1:] != (8,) else None,
    )
    monkeypatch.setattr(linear, "_HAS_AVX2_ONLY", True)
    manager = OpManager(CPU(), torch.device("cpu"))
    return manager.resolve(spec_of(256, 256)), manager.choices[0]


@pytest.fixture
def taken():
    return []


@pytest.fixture
def gemm(monkeypatch, taken):
    """Makes kernels that move a clock, and nothing else does,
    so the machine's load does not count.
    """
    clock = [0.0]

    def make(name, cost, product=F.linear):
        def multiply(x, *rest):
            clock[0] += cost(len(x))
            taken.append(name)
            return product(x, *rest)

        return multiply

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(linear, "_HAS_ONEDNN", False)
    monkeypatch.setattr(F, "linear", make("torch", lambda tokens: 40))
    return make


def test_the_dispatcher_takes_what_it_measured_and_remembers(monkeypatch, tmp_path, gemm, taken):
    gemm_kernels = dict(
        gemv=gemm("gemv", lambda n: 3 * n), gemm_tiled=gemm("gemm_tiled", lambda n: 5 + n)
    )
    for _ in range(2):
        taken.clear()
        linear._plans.clear()
        multiply, choice = choose(monkeypatch, tmp_path, **gemm_kernels)
        measured, taken[:] = bool(taken), []
        for tokens in (2, 3, 32, 33, 999):
            multiply(torch.ones(tokens, 256), torch.ones(256, 256), None)
        assert taken == ["gemv", "gemm_tiled", "gemm_tiled", "torch", "torch"]
        note = "as measured, gemv up to 2 tokens, gemm_tiled up to 32 tokens, then torch"
        assert choice.notes["vendor"] == note
    assert not measured


def test_a_kernel_that_is_wrong_only_for_many_tokens_fails_the_trial(monkeypatch, tmp_path, gemm):
    wide = gemm("gemm_tiled", lambda n: 1, lambda x, weight, bias: x @ weight.T * (len(x) < 99))
    _, choice = choose(monkeypatch, tmp_path, gemm_tiled=wide)
    assert choice.backend == "reference"
    assert "its kernel gemm_tiled disagrees with the reference" in choice.notes["vendor"]


@pytest.mark.parametrize("tokens", [2, 17])
def test_a_nan_stays_in_its_token_and_its_row(tokens):
    x, weight = torch.randn(tokens, 256), torch.randn(260, 256)
    x[-1, 3] = weight[255, 5] = torch.nan
    assert torch.equal(linear.linear(x, weight).isnan(), F.linear(x, weight).isnan())


@pytest.mark.parametrize("x", [torch.ones(2, 255), torch.ones(2, 256).double()])
def test_operands_that_do_not_fit_raise(x):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|same dtype"):
        linear.linear(x, torch.ones(256, 256))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changed_weight_is_followed(compiled):
    weight = torch.nn.Parameter(torch.randn(256, 256), requires_grad=False)
    operation = Operation("linear", CPU.vendor_kernels)
    multiply = torch.compile(
        lambda *args: operation(*args), backend="aot_eager", fullgraph=True, disable=not compiled
    )
    for tokens in (3, 3, 50, 50):
        assert_multiplies(torch.randn(tokens, 256), weight, None, multiply)
        weight.data[7].add_(1)


INTERRUPTED = """
import signal, torch
from vllm_fl.devices.cpu import linear
from vllm_fl.ops import Spec

signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
for tokens in (1, 16, 33, 100, 256) * 4:
    for rows, size in ((960, 576), (3072, 576), (576, 1536)):
        spec = Spec.of("linear", torch.float32, rows=rows, columns=size)
        for kernel in linear.GEMM_KERNELS.offer(spec).values():
            assert (kernel(torch.ones(tokens, size), torch.ones(rows, size), None) == size).all()
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_signals_do_no_harm():
    # In a fresh process: pytest's fault handler gives signals a stack of their own, which hides it.
    process = python("-c", INTERRUPTED)
    assert process.returncode == 0, process.stderr
