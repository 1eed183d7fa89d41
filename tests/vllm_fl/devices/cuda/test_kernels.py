"""vLLM's CUDA kernels cannot run here, so our calls are held to their wrappers' signatures."""

import ast
import inspect

import pytest
import torch
from vllm import _custom_ops

from vllm_fl.devices.cuda import kernels as cuda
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
