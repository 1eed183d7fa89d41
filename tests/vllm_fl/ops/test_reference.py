"""The reference operators against vLLM's own layers and router."""

import inspect
import itertools

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_fl.devices.cuda import reference as cuda
from vllm_fl.layers import custom_ops as layers
from vllm_fl.layers import moe_router
from vllm_fl.ops import Spec
from vllm_fl.ops.backends import reference
from vllm_fl.ops.samples import Samples

pytestmark = pytest.mark.vllm

ROPE = dict(max_position_embeddings=64, base=10000, dtype=torch.float32)


@pytest.fixture(autouse=True)
def configured():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.compiler.set_stance("force_eager"):
        yield


def assert_as_vllm(layer, *args):
    torch.testing.assert_close(layer(*args), layer.forward_native(*args))


@pytest.mark.parametrize("kind", [layers.RMSNorm, layers.GemmaRMSNorm])
def test_norms(kind):
    norm = kind(32)
    norm.weight.data.normal_()
    assert_as_vllm(norm, torch.randn(5, 3, 64)[..., :32])
    assert_as_vllm(norm, torch.randn(5, 32), torch.randn(5, 32))


def test_gates():
    for gate in (layers.SiluAndMul(), layers.GeluAndMul(), layers.GeluAndMul("tanh")):
        assert_as_vllm(gate, torch.randn(5, 64))


@pytest.mark.parametrize(("rotary_dim", "neox"), list(itertools.product((16, 8), (True, False))))
def test_rotary(rotary_dim, neox):
    shape = dict(head_size=16, rotary_dim=rotary_dim, is_neox_style=neox, **ROPE)
    positions, (query, key) = torch.randint(64, (5,)), torch.randn(5, 96).split([64, 32], dim=1)
    assert_as_vllm(layers.PlainRotary(**shape), positions, query, key)
    assert_as_vllm(layers.YaRNRotary(scaling_factor=2.0, **shape), positions, query, key)
    # In older releases vLLM's own needs a batch dimension.
    batched = (positions[None], query.view(1, 5, -1, 16), key.view(1, 5, -1, 16))
    assert_as_vllm(layers.DeepseekRotary(scaling_factor=2.0, **shape), *batched)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_sorting_tokens_by_expert_equals_running_every_expert(activation):
    shape = dict(size=16, inner=8, experts=12, top_k=2, activation=activation)
    args = Samples(Spec.of("fused_experts", torch.float32, **shape), torch.device("cpu"))(7)
    expected = cuda._through_every_expert(*args)
    torch.testing.assert_close(reference.fused_experts(*args), expected)


def vllms_router(**settings):
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

    method = inspect.unwrap(GroupedTopKRouter._compute_routing)
    return GroupedTopKRouter(top_k=3, global_num_experts=12, eplb_state=None, **settings), method


def by_expert(weights, ids):
    return torch.zeros(len(ids), 12).scatter_(1, ids.long(), weights)


@pytest.mark.releases(">=0.15")
@pytest.mark.parametrize("groups", [(4, 2), (1, 1), (3, 3), (5, 2), (12, 4), (24, 4)])
def test_grouped_routing(groups):
    hidden, logits = torch.zeros(40, 4), torch.randn(40, 12).bfloat16()
    for scoring, bias, renormalize, scale in itertools.product(
        ("softmax", "sigmoid"), (None, torch.randn(12) / 9), (True, False), (1.0, 2.5)
    ):
        layer, original = vllms_router(
            num_expert_group=groups[0],
            topk_group=groups[1],
            scoring_func=scoring,
            e_score_correction_bias=bias,
            renormalize=renormalize,
            routed_scaling_factor=scale,
        )
        if groups[0] < 12 and 12 % groups[0] == 0:
            expected = by_expert(*original(layer, hidden, logits.float(), None))
        else:  # vLLM calls a compiled kernel here, so its rule is spelt out
            sigmoid = bias is not None and scoring == "sigmoid"
            scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(dim=1)
            ids = (scores if bias is None else scores + bias).topk(3).indices
            expected = by_expert(scores.gather(1, ids), ids)
            expected /= expected.sum(dim=1, keepdim=True) if renormalize else 1
            expected *= 1 if bias is None else scale
        weights, ids = moe_router.compute_routing(None, layer, hidden, logits, torch.int64)
        assert (weights.dtype, ids.dtype) == (torch.float32, torch.int64)
        # bfloat16 logits can tie, so a row's weights are compared in order of size.
        torch.testing.assert_close(by_expert(weights, ids).sort().values, expected.sort().values)
        assert (by_expert(weights, ids).bool() == expected.bool()).all(dim=1).sum() >= 38


@pytest.mark.releases(">=0.15")
def test_an_unknown_scoring_is_left_to_vllm():
    layer, original = vllms_router(num_expert_group=4, topk_group=2, scoring_func="tanh")
    with pytest.raises(ValueError, match="Unsupported scoring function: tanh"):
        moe_router.compute_routing(original, layer, torch.zeros(2, 4), torch.randn(2, 12), None)
