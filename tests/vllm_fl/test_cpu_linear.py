"""Whichever product the CPU takes, it is torch's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support.processes import python
from vllm_fl.devices.cpu import linear
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops.operation import Operation

pytestmark = pytest.mark.vllm


def assert_multiplies(x, weight, bias=None, multiply=linear.linear):
    found = multiply(x, weight, bias)
    torch.testing.assert_close(found, F.linear(x, weight, bias), atol=1e-3, rtol=1e-4)


def operators_in(*args):
    with torch.profiler.profile() as profile:
        linear.linear(*args)
    return {event.name for event in profile.events()} & {"aten::mm", "mkldnn::_linear_pointwise"}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    tokens=st.sampled_from(
        [(), *[(n,) for n in (0, 1, 2, 3, 7, 8, 9, 16, 32, 33, 41)], (1, 5), (2, 40), (2, 140)]
    ),
    shape=st.sampled_from([(4, 16_389), (7, 16_389), (260, 257), (262, 256), (65_536, 1), (8, 8)]),
    strided=st.sampled_from(["", "", "x", "weight"]),
    biased=st.booleans(),
    threads=st.integers(1, 3),
)
def test_every_product_equals_torchs(tokens, shape, strided, biased, threads):
    torch.manual_seed(0)
    x = torch.randn(*tokens, 2 * shape[1])[..., ::2]
    weight = torch.randn(shape[::-1]).T if strided == "weight" else torch.randn(shape)
    torch.set_num_threads(threads)
    try:
        bias = torch.randn(shape[0]) if biased else None
        assert_multiplies(x if strided == "x" else x.contiguous(), weight, bias)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("tokens", [1, 8, 64, 100])
def test_our_kernels_take_up_to_64_tokens_anywhere_and_all_on_avx2(tokens):
    is_ours = not operators_in(torch.randn(tokens, 256), torch.randn(256, 256))
    assert is_ours == (tokens <= 64 or torch.backends.cpu.get_cpu_capability() == "AVX2")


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

linear._WIDE_TOKENS = 64  # as without AVX2, so that every product has its turn
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
for tokens in (1, 16, 33, 100, 256) * 10:
    for rows, size in ((960, 576), (3072, 576), (576, 1536)):
        y = linear.linear(torch.ones(tokens, size), torch.ones(rows, size))
        assert (y == size).all()
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_signals_do_no_harm():
    # In a fresh process: pytest's fault handler gives signals a stack of their own, which hides it.
    process = python("-c", INTERRUPTED)
    assert process.returncode == 0, process.stderr
