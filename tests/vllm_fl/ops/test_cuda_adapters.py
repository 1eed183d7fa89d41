"""vLLM's CUDA kernels cannot run here, so our calls are held to their wrappers' signatures."""

import ast
import inspect

import pytest
from vllm import _custom_ops

from vllm_fl.ops.backends import cuda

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
