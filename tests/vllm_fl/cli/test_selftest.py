"""``vllm-fl selftest``"""

import contextlib
import io
import json

import pytest

from support import npu
from vllm_fl.cli import main

pytestmark = pytest.mark.vllm

PLAIN = ("linear(", "grouped_linear(")
SMALL = ("--hidden-size", "128", "--dtype", "float16")
QUANTIZED = {"quantized_linear", "quantized_grouped_linear", "dequantize"}


def selftest(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["selftest", *arguments]), output.getvalue()


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_a_sound_chip_passes():
    status, text = npu.run(selftest, "A2", *SMALL).value
    assert status == 0
    assert text.endswith("Ascend910B3 (A2 profile): 24 passed, 0 failed, 5 skipped\n")


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_a_kernel_that_ends_its_process_is_named_and_the_rest_go_on():
    broken = dict(CANN_FAULT="RopeOperation")
    status, text = npu.run(selftest, "310P", "--json", *SMALL, **broken).value
    results = json.loads(text)["results"]
    failed = [row for row in results if row["status"] == "failed"]
    assert status == 1
    assert {row["spec"].partition("(")[0] for row in failed} == {"rotary_embedding"}
    assert {row["note"] for row in failed} == {"ended its process: RopeOperation setup failed!"}
    assert [row["status"] for row in results if "attention" in row["spec"]] == [
        *["passed"] * 3,
        "skipped",  # MLA
    ]
    assert [row["status"] for row in results if row["spec"].startswith(PLAIN)] == ["passed"] * 3


def test_a_dtype_that_the_chip_lacks_is_refused():
    outcome = npu.run(selftest, "310P", "--dtype", "bfloat16")
    assert outcome.value == (2, "")
    assert "computes in float16, float32, not in bfloat16" in outcome.output


def test_on_the_cpu_it_tries_our_own_kernels_and_claims_no_more(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, text = selftest("--json", "--dtype", "float32")
    rows = json.loads(text)["results"]
    passed = {row["spec"].partition("(")[0] for row in rows if row["status"] == "passed"}
    small = {"rms_norm", "fused_add_rms_norm", "silu_and_mul", "rotary_embedding"}
    large = {"attention", "linear", "fused_experts", "grouped_linear"}
    assert (status, passed) == (0, small | large | QUANTIZED)
