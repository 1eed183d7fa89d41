"""What our layers do not take goes to vLLM's own ``forward``, and comes back in its dtype."""

from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_fl.layers import custom_ops as layers

pytestmark = pytest.mark.vllm

HALF = torch.bfloat16
POSITIONS = torch.arange(5)


def half(*shape):
    return torch.randn(5, *shape, dtype=HALF)


def with_a_float32_table():
    layer = layers.DeepseekRotary(16, 16, 8, 1e4, False, 4.0, HALF)
    layer.cos_sin_cache = layer.cos_sin_cache.float()
    return layer


# All are built for float32 unless they say otherwise.
CASES = {
    "wider weight": (lambda: layers.RMSNorm(16), lambda: [half(16)]),
    "wider weight, residual": (lambda: layers.RMSNorm(16), lambda: [half(16), half(16)]),
    "wider residual": (
        lambda: layers.RMSNorm(16, dtype=HALF),
        lambda: [half(16), half(16).float()],
    ),
    "no weight": (lambda: layers.RMSNorm(16, has_weight=False, dtype=HALF), lambda: [half(16)]),
    "gemma": (lambda: layers.GemmaRMSNorm(16), lambda: [half(16), half(16)]),
    "gemma, wider residual": (
        lambda: layers.GemmaRMSNorm(16).to(HALF),
        lambda: [half(16), half(16).float()],
    ),
    "silu": (layers.SiluAndMul, lambda: [half(16)]),
    "gelu": (layers.GeluAndMul, lambda: [half(16)]),
    "no key": (
        lambda: layers.PlainRotary(16, 16, 8, 1e4, True, HALF),
        lambda: [POSITIONS, half(32), None],
    ),
    "float32 table": (with_a_float32_table, lambda: [POSITIONS, half(4, 16), half(1, 16)]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fallback_is_vllms_choice_in_the_inputs_dtype(case):
    build, make_arguments = CASES[case]
    with set_current_vllm_config(VllmConfig()):
        layer, fallback = build(), build()
    arguments = make_arguments()
    expected = fallback.forward_native(*(x if x is None else x.clone() for x in arguments))
    layer._forward_method = chosen = mock.Mock(wraps=layer._forward_method)
    found = layer(*arguments)

    assert chosen.call_count == 1
    if isinstance(found, torch.Tensor):
        found, expected = [found], [expected]
    assert found[0].dtype == HALF
    if case == "float32 table":
        assert found[1].dtype == HALF
    torch.testing.assert_close(found, expected, check_dtype=False, atol=0, rtol=2**-7)


@pytest.mark.parametrize("case", ["wider weight, residual", "gemma", "gelu", "no key"])
def test_a_fallback_traces_whole_under_torch_compile(case):
    build, make_arguments = CASES[case]
    with set_current_vllm_config(VllmConfig()):
        layer = build()
    arguments = make_arguments()
    torch._dynamo.reset()
    with torch.inference_mode():
        found = torch.compile(layer, fullgraph=True, backend="eager")(*arguments)
        torch.testing.assert_close(found, layer(*arguments))
