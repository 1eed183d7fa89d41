"""The CPU's matmul kernels give torch's float32 results."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support.processes import python
from vllm_fl.devices.cpu import linear
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops import Spec
from vllm_fl.ops.manager import OpManager
from vllm_fl.ops.operators import Operation

pytestmark = pytest.mark.vllm

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_multiplies(x, weight, bias=None, multiply=linear.linear):
    found = multiply(x, weight, bias)
    torch.testing.assert_close(found, F.linear(x, weight.float(), bias), atol=1e-3, rtol=1e-4)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    tokens=st.sampled_from([(), (1, 5), (2, 140)]) | st.tuples(st.integers(0, 50)),
    rows=st.integers(1, 50) | st.just(262),
    columns=st.sampled_from([16, 48, 1024, 1040, 2576]),
    dtype=st.sampled_from(DTYPES),
    strided=st.sampled_from(["", "", "x", "bias"]),
    biased=st.booleans(),
    threads=st.integers(1, 3),
)
def test_it_equals_torch(tokens, rows, columns, dtype, strided, biased, threads):
    torch.manual_seed(0)
    x, bias = torch.randn(*tokens, 2 * columns)[..., ::2], torch.randn(2 * rows)[::2]
    x, bias = x if strided == "x" else x.contiguous(), bias if strided else bias.contiguous()
    torch.set_num_threads(threads)
    try:
        assert_multiplies(x, torch.randn(rows, columns).to(dtype), bias if biased else None)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_finite_half_value_widens_exactly(dtype, tokens):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num(0, 0, 0)
    weight = values.view(-1, 16)
    found = [linear.linear(some, weight) for some in torch.eye(16).split(tokens)]
    assert torch.equal(torch.cat(found), weight.T.float())


@pytest.mark.parametrize("weight", [torch.randn(9, 257), torch.randn(256, 9).T])
def test_torch_takes_what_the_kernels_do_not(weight):
    assert_multiplies(torch.randn(3, weight.shape[1]), weight)


def test_a_kernel_that_is_wrong_only_for_many_tokens_in_float16_fails_the_trial(
    monkeypatch, tmp_path
):
    def matmul(x, weight, *rest, right=linear.matmul):
        return right(x, weight, *rest) * (len(x) < 99 or weight[0].dtype is not torch.float16)

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(linear, "matmul", matmul)
    manager = OpManager(CPU(), torch.device("cpu"))
    manager.resolve(Spec.of("linear", torch.float32, rows=256, columns=256, bias=False))
    assert manager.choices[0].backend == "reference"
    assert "disagrees with the reference" in manager.choices[0].notes["vendor"]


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


AVX2 = """
import torch
from vllm_fl.devices.cpu import attention, linear, openmp
from vllm_fl.ops import Spec
from vllm_fl.ops.attention import trial

cpu, heads = torch.device("cpu"), dict(heads=4, kv_heads=2, head_size=24, block_size=16)
spec = Spec.of("attention", torch.float32, adjusted=False, **heads)
print(trial.disagreement(attention.InPlacePages, spec, cpu))
print(linear.disagreement(Spec.of("linear", torch.float32, rows=55, columns=1040), cpu))
print(openmp.LANES)
"""


@pytest.mark.nightly
def test_the_kernels_for_narrower_vectors_are_right_too():
    process = python("-c", AVX2, ATEN_CPU_CAPABILITY="avx2")
    assert process.stdout.split() == ["None", "None", "8"], process.stderr
