"""Both CUDA platforms on pretend GPUs. With the full wheel, the answers are vLLM's own."""

from functools import cache

import pytest
from ray._private.accelerators import nvidia_gpu

from support.fake_gpu import CARDS
from support.processes import python, result

pytestmark = [pytest.mark.vllm, pytest.mark.nightly(also_in_ci=["0.20.2"])]

either_wheel = pytest.mark.parametrize("wheel", ["full", "empty"])


@cache
def run(wheel):
    return python("-m", "support.cuda_cases", wheel)


def facts(wheel):
    return result(run(wheel))


def on(index, local_rank):
    return {"devices": [f"cuda:{index}"], "selected": [index], "local_ranks": [local_rank]}


@pytest.mark.parametrize(
    ("wheel", "platform"), [("full", "NativeCUDAPlatform"), ("empty", "CUDAPlatform")]
)
def test_a_driver_that_sees_no_gpu_can_ask_for_cuda(wheel, platform):
    assert facts(wheel)["platform"] == platform
    assert facts(wheel)["driver's dtype"] == "torch.bfloat16"


def test_hidden_gpus_mean_the_cpu_and_one_line_says_so():
    assert (facts("empty")["hidden"], facts("empty")["shown"]) == (["cpu"] * 2, ["cuda"] * 2)
    assert run("empty").stderr.count("runs on cpu: CUDA_VISIBLE_DEVICES hides") == 1


def test_vllms_own_platform_claims_hidden_gpus_as_forecast():
    assert facts("full")["hidden"] == facts("full")["shown"] == [None, None]


@either_wheel
def test_numbers_and_uuids_name_the_cards_that_torch_would_use(wheel):
    lists = facts(wheel)["cards"]
    assert [[card["torch"] for card in cards] for cards in lists] == [[2, 0], [3, 1], [2]]
    for found in (card for cards in lists for card in cards):
        name, uuid, capability, memory = CARDS[found["torch"]]
        assert found["physical"] == found["torch"]
        assert found["card"] == [name, uuid, list(capability), memory]
    assert facts(wheel)["mig"] == CARDS[2].name
    assert "'GPU-a' names 2 of this machine's GPUs" in facts(wheel)["ambiguous"]


@either_wheel
def test_ray_is_told_to_hide_no_gpu_and_may_set_the_variable_late(wheel):
    assert facts(wheel)["late variable"] == [CARDS[0].name, CARDS[3].name]
    assert facts("empty")["ray"] == [nvidia_gpu.NOSET_CUDA_VISIBLE_DEVICES_ENV_VAR]


@either_wheel
def test_a_worker_and_its_groups_share_the_device_of_its_rank(wheel):
    placements = facts(wheel)["placements"]
    assert placements["plain"] == placements["uuids"] == on(1, local_rank=1)


@either_wheel
@pytest.mark.releases(">=0.24")
def test_they_share_the_device_that_was_assigned(wheel):
    placements = facts(wheel)["placements"]
    assert placements["ids"] == on(2, local_rank=1)
    assert placements["ids among uuids"] == on(1, local_rank=0)
    assert placements["uuid as id"] == on(3, local_rank=0)


def test_too_few_gpus_are_named():
    message = facts("empty")["placements"]["too few"]
    assert "a GPU of its own, number 1, and torch sees 1" in message


@pytest.mark.releases(">=0.24")
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("too few ids", "worker 2 needs a device of its own, and --device-ids lists 2"),
        ("no such id", "a GPU of its own, number 7, and torch sees 4"),
        ("unpatched", "worker is on cuda:2 and vLLM's process groups are on cuda:1"),
    ],
)
def test_a_wrong_assignment_stops_the_start(case, message):
    assert message in facts("empty")["placements"][case]


@pytest.mark.releases(">=0.14")
def test_a_float32_table_goes_to_vllms_kernel_and_keeps_the_dtype():
    assert facts("full")["rotary"] == {
        "layer": "DeepseekRotary",
        "table": "torch.float32",
        "results": [["torch.bfloat16", True]] * 2,
    }


def test_batch_invariance_keeps_vllms_kernels_or_is_refused():
    layers, flaggems = facts("full")["usual"]
    assert flaggems
    assert {"RMSNorm", "UnquantizedFusedMoEMethod"} <= set(layers)
    assert facts("full")["invariant"] == [[], False]
    assert "cannot run this on cuda yet: batch invariance" in facts("empty")["invariant"]
