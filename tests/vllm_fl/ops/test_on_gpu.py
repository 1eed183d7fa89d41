"""What only real kernels and a real clock can confirm. It needs a GPU and FlagGems."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding

from vllm_fl.layers import custom_ops as layers
from vllm_fl.ops import Mode, Spec, aten_trial, trial
from vllm_fl.ops.backends import flagos

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]

HALF = torch.bfloat16


def verdict(op, mode=None, **shape):
    return trial.run(trial.Trial(Spec.of(op, HALF, **shape), flagos.__name__, "cuda", mode))


def test_the_trial_sees_flaggems_experts_stall():
    experts = dict(size=256, inner=128, experts=8, top_k=2, activation="silu")
    assert verdict("fused_experts", Mode(), **experts).stall
    gate = verdict("silu_and_mul", Mode(), size=256)
    assert (gate.problem, gate.stall) == (None, None)


def test_the_trial_tells_sound_overrides_from_faulty_ones():
    names = ("softmax", "silu", "maximum", "topk")
    problems = {name: verdict(aten_trial.OP, name=name).problem for name in names}
    assert [name for name in names if problems[name]] == ["maximum", "topk"], problems


def test_deepseeks_rotary_keeps_the_dtype_beside_a_float32_table():
    shape = (64, 64, 16, 1e4, False, 4.0)
    with set_current_vllm_config(VllmConfig()), torch.device("cuda"):
        ours = layers.DeepseekRotary(*shape, HALF)
        exact = DeepseekScalingRotaryEmbedding(*shape, torch.float32)
        positions, query, key = torch.arange(5), torch.randn(5, 4, 64), torch.randn(5, 1, 64)
    ours.cos_sin_cache = exact.cos_sin_cache.clone()
    expected = [each.to(HALF) for each in exact.forward_native(positions, query, key)]
    found = ours(positions, query.to(HALF), key.to(HALF))
    torch.testing.assert_close(list(found), expected, atol=0.05, rtol=0.02)
