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
    assert "softmax" in facts["denied"]
    assert "mm" not in facts["denied"]


def test_a_typo_is_reported(run):
    assert (
        "names 'sofmax', which is no operator and is ignored; did you mean softmax?" in run.stderr
    )
    assert "silu_and_mul" not in run.stderr


def test_the_record_names_the_operators_used(run):
    assert "GEMS FUSED_ADD_RMS_NORM" in result(run)["record"]
