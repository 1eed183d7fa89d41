"""``vllm-fl selftest``"""

import contextlib
import io
import json
import socket

import pytest

from support import npu
from support.releases import NEWEST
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
    assert text.endswith("Ascend910B3 (A2 profile): 25 passed, 0 failed, 7 skipped\n")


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


def engines_report(path, *arguments):
    status, text = selftest("--engine", "--report", str(path), *arguments)
    return status, text, path.read_text()


@pytest.mark.nightly
@pytest.mark.engine
@pytest.mark.timeout(1800)
def test_every_engine_passes_on_the_cpu(tmp_path):
    status, text, written = engines_report(tmp_path / "report.json")
    report = json.loads(written)
    assert (status, report["finished"]) == (0, True), text
    assert [row["status"] for row in report["results"]][::2] == ["passed"] * 5
    assert all(row["decode_ms"] > 0 and row["kernels"] for row in report["results"])
    assert report["versions"]["vllm"]


@pytest.mark.engine
@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize(
    ("model", "fault", "statuses", "note"),
    [
        pytest.param(
            "dense",
            "frozen length",
            ["passed", "failed"],
            "in a graph, attention",
            marks=pytest.mark.nightly,
        ),
        pytest.param("w4a16-moe", "", ["passed", "passed"], "", marks=pytest.mark.nightly),
        pytest.param(
            "hybrid", "", ["passed", "skipped"], "recurrent layers", marks=pytest.mark.nightly
        ),
    ],
)
def test_engines_on_a_chip(tmp_path, model, fault, statuses, note):
    job = tmp_path / "report.json", "--model", model
    status, text, written = npu.run(engines_report, "A2", *job, CANN_FAULT=fault).value
    rows = json.loads(written)["results"]
    assert ([row["status"] for row in rows], status) == (statuses, int("failed" in statuses)), text
    assert note in rows[1]["note"]


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_a_report_names_a_crash_and_no_folder_or_host(tmp_path, monkeypatch):
    """The child is a script that dies as an engine would."""
    crash = f"OSError: {socket.gethostname()} at 10.1.2.3:80 lacks {tmp_path}/lib.so"
    crash += ", as does 10.1.2.4 in /home/alice"
    (script := tmp_path / "python").write_text(f"#!/bin/sh\necho '{crash}' >&2; exit 3\n")
    script.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(script))
    status, text, written = engines_report(tmp_path / "report.json", "--model", "dense")
    assert status == 1
    assert "0 passed, 2 failed" in text
    assert "status 3. OSError: HOST at HOST lacks .../lib.so, as does HOST in .../USER" in written
    assert tmp_path.name not in written


def test_a_report_has_the_log_of_an_engine_that_hangs(tmp_path, monkeypatch):
    hang = 'case "$*" in *probes.selftest*) echo capturing >&2; exec sleep 60;; esac'
    (script := tmp_path / "python").write_text(f"#!/bin/sh\n{hang}\nexit 3\n")
    script.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(script))
    monkeypatch.setattr("vllm_fl.cli.engine_selftest._TIMEOUT", 2)
    status, _, written = engines_report(tmp_path / "report.json", "--model", "dense")
    first = json.loads(written)["results"][0]
    assert (status, first["note"], first["log"]) == (1, "no answer in 2 s", ["capturing"])


def test_a_report_that_cannot_be_written_stops_it_at_once(tmp_path, capsys):
    assert selftest("--engine", "--report", str(tmp_path / "absent/report.json")) == (2, "")
    assert "cannot write the report" in capsys.readouterr().err
