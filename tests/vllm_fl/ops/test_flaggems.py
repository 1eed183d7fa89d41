"""The real FlagGems. Only the Triton of vLLM 0.20.2 interprets all the kernels that we use."""

import pytest

from support.processes import python, result

pytestmark = [pytest.mark.vllm, pytest.mark.releases("==0.20.2")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("gems"))
    interpreted = dict(GEMS_VENDOR="nvidia", FLAGGEMS_CACHE_DIR=cache)
    return python("-m", "support.gems", VLLM_CACHE_ROOT=cache, **interpreted)


def test_every_kernel_agrees_with_the_reference(run):
    # The run is strict, so a kernel that disagreed would have ended it.
    refused = {
        spec: note for spec, (by, note) in result(run)["preferred"].items() if by != "flagos"
    }
    assert len(result(run)["preferred"]) == 20
    assert list(refused.values()) == ["rotates whole heads only"]


def test_the_lists_and_the_switch_cover_the_fused_kernels(run):
    facts = result(run)
    assert [by for by, _ in facts["listed"].values()] == ["reference"] * 2 + ["flagos"] * 2
    assert list(facts["disabled"].values()) == [["reference", "USE_FLAGGEMS is off"]]


def test_torchs_operators_are_replaced_only_as_asked(run):
    facts = result(run)
    assert facts["unasked"] is facts["off"] is None
    assert facts["allowed"] == ["mm"]
    assert facts["denied"] == ["mul_", "softmax"]


def test_a_replacement_that_fails_its_trial_or_has_none_stays_off(run):
    # Its layer norm really does give the mean another shape than torch's.
    assert "keeps its own layer_norm, since FlagGems' gave torch.float16" in run.stderr
    assert "keeps its own exponential_, since FlagGems' cannot be compared" in run.stderr
    assert result(run)["strict"].endswith("and VLLM_FL_STRICT is on.")
    assert result(run)["without samples"] == []


def test_the_trial_finds_a_fault_that_was_reproduced_on_a_gpu(run):
    assert result(run)["topk"].startswith("disagrees with torch")


def test_a_known_fault_stays_off_even_by_name_or_without_the_trial(run):
    assert "keeps its own index, since FlagGems' is known to be faulty" in run.stderr
    untried = set(result(run)["untried"])
    assert len(untried) > 300
    denied_upstream = "pad constant_pad_nd fill_scalar_ index arange_start topk maximum true_divide"
    assert untried.isdisjoint([*denied_upstream.split(), "scatter_"])


def test_only_its_experts_compile_for_each_token_count(run):
    assert result(run)["stalling"] == ["fused_experts"]


def test_a_typo_is_reported(run):
    assert (
        "names 'sofmax', which is no operator and is ignored; did you mean softmax?" in run.stderr
    )
    assert "silu_and_mul" not in run.stderr


def test_the_record_names_the_operators_used(run):
    assert "GEMS FUSED_ADD_RMS_NORM" in result(run)["record"]
