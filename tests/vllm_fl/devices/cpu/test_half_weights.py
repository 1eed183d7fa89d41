"""Weights that stay in half precision never round a result or an update.

The oracles are a plain float32 tensor, and transformers in float32.
"""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support import engines, logprob_checks, models
from support.releases import NEWEST
from vllm_fl.devices.cpu import half_weights, linear
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.probes import lora
from vllm_fl.sleep import memory
from vllm_fl.support import releases

pytestmark = pytest.mark.vllm

HALVES = [torch.bfloat16, torch.float16]
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(dtype=torch.float32),
    compilation_config=SimpleNamespace(mode=0),
    parallel_config=SimpleNamespace(use_ray=False),
)
FINE = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
COARSE = (FINE * 8).round() / 8  # both half dtypes hold these exactly


def built(prepare=lambda layer: None):
    layer = torch.nn.Linear(16, 8, bias=False).requires_grad_(False)
    layer.quant_method = None
    prepare(layer)
    return half_weights.initialize_model(lambda **_: layer, vllm_config=CONFIG)


def loaded(dtype):
    layer = built()
    with half_weights.running_model():
        view = layer.weight.data
        view.narrow(0, 0, 3).copy_(COARSE[:3].to(dtype))
        view[3:] = COARSE[3:].to(dtype)
    return layer


EXACT_WRITES = [
    lambda w: w.copy_(-COARSE),
    lambda w: w.data[2:5].copy_(COARSE[:3].half()),
    lambda w: w.data.T[1].fill_(0.5),
    lambda w: w[6:].data.zero_(),
    lambda w: w.detach().__setitem__(0, COARSE[1].bfloat16()),
]
FINE_WRITES = [
    lambda w: w.data.copy_(FINE),
    lambda w: w.data.narrow(1, 4, 4).copy_(FINE[:, :4]),
    lambda w: w.copy_(other=FINE),
    lambda w: w.data.fill_(1.0001),
    lambda w: w.data.__setitem__([1, 3], FINE[:2]),
    lambda w: w.data.__iadd__(FINE * 1e-4),
    lambda w: w.view(-1).mul_(1.0001),
    lambda w: w.data.addmm_(FINE[:, :2], FINE[:2], alpha=1e-4),
    lambda w: torch.add(FINE, 1, out=w.data),
    lambda w: torch._foreach_copy_([w.data], [FINE]),
    lambda w: torch.ops.aten.copy_.default(w.data, FINE),
    lambda w: torch.nn.init.constant_(w, 1.0001),
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    dtype=st.sampled_from(HALVES),
    writes=st.lists(
        st.tuples(st.sampled_from(EXACT_WRITES + FINE_WRITES), st.booleans()), max_size=3
    ),
    mode=st.sampled_from([torch.no_grad, torch.inference_mode, half_weights.running_model]),
)
def test_no_write_is_rounded_and_only_an_inexact_one_widens(dtype, writes, mode):
    layer, expected = loaded(dtype), COARSE.clone()
    earlier = layer.state_dict()["weight"]
    for write, through_view in writes:
        with mode():
            write(earlier if through_view else layer.weight)
        write(expected)
    assert torch.equal(linear.linear(torch.eye(16), layer.weight), expected.T)
    assert torch.equal(earlier.float(), expected)
    is_exact = all(write in EXACT_WRITES for write, _ in writes)
    assert layer.weight.dtype is (dtype if is_exact else torch.float32)
    layer.weight.add_(1)  # it has not become an inference tensor


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("use", "widens"),
    [
        (lambda w: FINE.to(w.dtype), False),
        (lambda w: F.embedding(torch.tensor([1, 5]), w) * 1.0001, False),
        (lambda w: w[[1, 5]] * 1.0001, False),
        (lambda w: linear.linear(FINE, w), False),
        (lambda w: F.linear(FINE, w), True),
        (lambda w: FINE @ w.T, True),
        (lambda w: FINE.type_as(w), True),
        (lambda w: w.data[:2] * 1.0001, True),
        (lambda w: w.view(torch.int32), True),
        (lambda w: w.new_ones(2), True),
    ],
)
def test_a_model_sees_float32(dtype, use, widens):
    layer = loaded(dtype)
    with half_weights.running_model():
        found = use(layer.weight)
    torch.testing.assert_close(found, use(COARSE), atol=1e-5, rtol=0)
    assert layer.weight.dtype is (torch.float32 if widens else dtype)


def test_an_extension_reads_and_copies_it_as_it_is():
    layer = loaded(torch.bfloat16)
    tensor = layer.state_dict()["weight"]
    copies = [tensor.clone(), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(layer).weight]
    for each in [*copies, layer.weight]:
        torch.testing.assert_close(each, COARSE.bfloat16(), atol=0, rtol=0)


def test_a_float32_checkpoint_and_a_weight_with_an_earlier_view_stay_plain():
    viewed = built(lambda layer: setattr(layer, "flat", layer.weight.view(-1)))
    viewed.weight.copy_(COARSE.bfloat16())
    assert torch.equal(viewed.flat, COARSE.flatten())
    assert type(loaded(torch.float32).weight) is torch.nn.Parameter


@pytest.mark.parametrize("dtype", HALVES)
def test_rows_that_sleep_discarded_are_missed_after_a_wider_update(dtype):
    layer = loaded(dtype)
    asleep = memory.SleepingWeights(CPU(), torch.device("cpu"), [layer], ["weight"])
    with pytest.raises(RuntimeError):
        layer.weight.data.copy_(FINE)
    asleep.wake()
    layer.weight[:7].copy_(FINE[:7])
    assert memory.still_blank(CPU(), layer, ["weight"]) == ["weight"]
    layer.weight[7:].copy_(FINE[7:])
    assert memory.still_blank(CPU(), layer, ["weight"]) == []
    assert torch.equal(layer.weight, FINE)


@pytest.mark.engine
@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_experts_with_lora_sleep_and_reloads_on_two_ranks(tmp_path):
    from vllm.lora.request import LoRARequest

    old, same, wider = (
        models.tiny("qwen3-moe", tmp_path / str(seed), seed, stored)
        for seed, stored in enumerate([torch.float16, torch.float16, torch.float32])
    )
    adapted = lora.adapter(old, tmp_path / "lora", 1, ("q_proj", "o_proj"))
    options = dict(tensor_parallel_size=2, enable_sleep_mode=True, enable_lora=True)
    with engines.running_tiny(old, dtype="auto", **options, **logprob_checks.OPTIONS) as llm:

        def assert_follows(reference, dtype, adapter=None):
            prompts = [dict(prompt_token_ids=each) for each in models.random_prompts(5, 90)]
            found = llm.generate(prompts, logprob_checks.params(8), lora_request=adapter)
            logprob_checks.assert_follows(logprob_checks.answers(found), reference.logits)
            assert llm.collective_rpc("probe_dtypes") == [[f"torch.{dtype}"]] * 2

        assert_follows(adapted, "float16", LoRARequest("1", 1, str(tmp_path / "lora")))
        llm.sleep(level=1)
        llm.wake_up()
        assert_follows(models.Reference(old), "float16")
        for model, dtype in [(same, "float16"), (wider, "float32")] * releases.is_in(">=0.16"):
            llm.sleep(level=2)
            llm.wake_up()
            llm.collective_rpc("reload_weights", kwargs=dict(weights_path=model))
            assert_follows(models.Reference(model), dtype)
