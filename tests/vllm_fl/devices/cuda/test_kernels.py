"""vLLM's CUDA kernels cannot run here, so our calls are held to their wrappers' signatures."""

import ast
import inspect
from itertools import pairwise

import pytest
import torch
from vllm import _custom_ops

from vllm_fl.devices.cuda import kernels as cuda
from vllm_fl.devices.cuda import reference
from vllm_fl.runner.hooks import weak_ref_tensor

pytestmark = pytest.mark.vllm


def test_every_call_binds():
    calls = [
        node
        for node in ast.walk(ast.parse(inspect.getsource(cuda)))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("ops.")
    ]
    assert len(calls) == 5
    for call in calls:
        inspect.signature(getattr(_custom_ops, call.func.attr)).bind(*call.args)


def test_a_weak_view_shares_memory_without_owning_it():
    owner = torch.arange(12.0).view(3, 4)
    view = weak_ref_tensor(owner[1:, ::2])
    owner += 1
    assert view.tolist() == [[5, 7], [9, 11]]
    assert view.untyped_storage()._cdata != owner.untyped_storage()._cdata


@pytest.mark.parametrize("ends", [[1, 1, 2, 3], [2, 5, 5, 9], [0, 1, 1, 2], [3, 3, 4, 6]])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_grouped_matmul_reads_nothing_back_while_it_is_captured(monkeypatch, ends, is_quantized):
    """In the last two, some rows are for the experts of other ranks."""
    monkeypatch.setattr(reference, "_is_captured", lambda x: True)
    torch.manual_seed(0)
    codes, scales = torch.randint(-9, 9, (4, 6, 8), dtype=torch.int8), torch.rand(4, 6, 1)
    rows, plain = torch.randn(3 if ends[-1] <= 3 else 9, 8), (codes + 1) * scales

    def run(place):
        x, limits = rows.to(place), torch.tensor(ends, device=place)
        if not is_quantized:
            return reference.grouped_linear(x, plain.to(place), limits)
        parts = (each.to(place) for each in (codes, scales, torch.ones_like(scales)))
        return reference.quantized_grouped_linear(x, *parts, limits, False)

    assert run("meta").shape == (len(rows), 6)  # such a tensor has no values to read
    expected = [rows[a:b] @ w.T for (a, b), w in zip(pairwise([0, *ends]), plain, strict=True)]
    torch.testing.assert_close(run("cpu")[: ends[-1]], torch.cat(expected))
