"""What only real vLLM, pydantic and torch.compile can show. One interpreter serves all cases."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.vllm, pytest.mark.nightly(also_in_ci=["0.20.2"])]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    results = tmp_path_factory.mktemp("real") / "results.json"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PATCHKIT_")}
    process = subprocess.run(
        [sys.executable, "-m", "support.real_host_cases", str(results)],
        env={**environment, "VLLM_FL_PLATFORM": "off", "PATCHKIT_STATUS": "off"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(results.read_text())


def test_a_tuple_target_finds_the_moved_cdiv(seen):
    assert seen["moved"]["tuple"] == "tuple applied" and seen["moved"]["calls"] == [[7, 2]]


def test_a_single_target_says_where_cdiv_lives_now(seen):
    assert seen["moved"]["single"].startswith("single failed")
    assert "vllm.utils.math_utils" in seen["moved"]["single"]


def test_vllms_own_copies_of_cdiv_are_rebound_and_restored(seen):
    assert seen["moved"]["copies_patched"] > 0 and seen["moved"]["copies_left"] == 0


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("default", "dataclass field"),
        ("validator", "pydantic validator"),
        ("model", "pydantic field"),
    ],
)
def test_a_config_default_or_validator_is_refused_with_the_cause(seen, case, cause):
    assert seen["inert"][case].startswith(f"{case} failed") and cause in seen["inert"][case]


def test_wrapping_init_changes_a_config_default(seen):
    assert seen["inert"]["through_init"] == 0.25


@pytest.mark.parametrize(
    "case", ["function", "second", "copy", "method", "static", "replaced", "compiled"]
)
def test_a_patch_runs_inside_compiled_code(seen, case):
    before, patched, reverted = seen["compiled"][case]
    assert patched == before + 100 and reverted == before


def test_code_that_was_compiled_earlier_follows_an_edit_and_its_revert(seen):
    assert seen["compiled_edits"] == [[7, 9, 7], [107, 109, 107], [7, 9, 7]]


def test_during_breaks_the_graph_and_gives_the_right_result(seen):
    assert seen["compiled_during"] == [208, 8, 208, "Unsupported"]


def test_a_triton_kernel_runs_its_edits_and_loses_each_alone(seen):
    plain, more, both, negative = [1, 3, 5, 7], [10, 12, 14, 16], [10, 8, 6, 4], [1, -1, -3, -5]
    assert seen["kernels"]["rounds"] == [plain, more, both, negative, plain]


def test_triton_compiles_the_edited_source_under_another_key(seen):
    before, edited, reverted = seen["kernels"]["sources"]
    assert edited == ["tl.store(out + offsets, offsets * step + 10)", "tl.store(out, 6)"]
    old_key, new_key, last_key = seen["kernels"]["keys"]
    assert reverted == before != edited and last_key == old_key != new_key


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("plain", "plain applied"),
        ("tuned", "tuned applied"),
        ("hook", "cannot call a hook"),
        ("inner", "name the kernel, toy.compiled:fill"),
    ],
)
def test_what_a_triton_kernel_takes(seen, case, words):
    assert words in seen["kernels"][case]


def test_vllms_functions_compile_from_source_to_what_is_running(seen):
    assert seen["recompiled"] > 150


def test_models_that_embed_a_replaced_one_follow_it_there_and_back(seen):
    def reply(usage):
        return {"usage": usage, "parts": {"a": [usage]}, "earlier": {}}

    plain, detailed = reply({"tokens": 5}), reply({"tokens": 5, "extra": 2})
    assert seen["embedded"] == {
        "rounds": [plain, detailed, plain],
        "warnings": ["the original Usage is still the type of a field of toy.replies:Config"],
    }
