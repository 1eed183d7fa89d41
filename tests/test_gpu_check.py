"""``scripts/gpu-check`` passes only when all ran and met its target, and always leaves a report."""

import json
import re
import shutil
import signal
import sys
import tarfile
import time
from pathlib import Path

import pytest

from support.processes import python
from vllm_fl.devices import cuda

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "scripts"))

from gpu_check import command, pack  # noqa: E402


@pytest.fixture
def check(tmp_path, monkeypatch):
    scripted = tmp_path / "python"
    script = ROOT / "tests" / "support" / "scripted_gpu.py"
    scripted.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
    scripted.chmod(0o755)
    monkeypatch.setattr(command, "_environment", lambda: (str(scripted), None))
    monkeypatch.setattr(signal, "signal", lambda *args: None)

    def check(*options, gpu=True, **script):
        monkeypatch.setattr(cuda, "has_gpu", lambda: gpu)
        monkeypatch.setenv("SCRIPT", json.dumps(script))
        monkeypatch.setattr(sys, "argv", ["gpu-check", "--report", str(tmp_path), *options])
        status = command.main()
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["passed"] == (status == 0)
        assert ("**Passed.**" in (tmp_path / "report.md").read_text()) == (status == 0)
        return status, report

    return check


def test_a_pass_has_the_card_the_tests_and_the_figures_and_does_not_linger(check):
    status, report = check()
    assert (status, report["machine"]["card"]) == (0, "H100")
    assert list(report["tests"].values()) == ["passed"] * 2
    assert [row["target"] for row in report["operators"] + report["throughput"]] == ["met"] * 3

    status, report = check(gpu=False)
    assert status == 2
    assert "no NVIDIA GPU" in report["faults"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status", "fault"),
    [
        (dict(slower=1.06), 1, "operators: 1 of 1 fall short"),
        (dict(without="flagos"), 1, "operators: nothing to judge"),
        (dict(faster=1.29), 1, "throughput: 2 of 2 fall short"),
        (dict(fails="test_two"), 1, "tests: 1 of 2 fall short"),
        (dict(tests=[]), 1, "tests: nothing to judge"),
        (dict(fails="--models moe"), 1, "throughput, moe: failed"),
        (dict(fails="--model hybrid"), 1, "selftest, hybrid: failed"),
        (dict(fails="probe.py"), 2, "vLLM did not start with the plugin (it broke)"),
        (dict(machine=dict(card=None)), 2, "torch cannot use this machine's GPU"),
        (dict(machine=dict(platform="vllm.Cuda")), 2, "vLLM took the platform vllm.Cuda"),
    ],
)
def test_anything_less_is_no_pass(check, script, status, fault):
    found, report = check(**script)
    assert found == status
    assert report["faults"][0].startswith(fault)


def test_a_rehearsal_never_passes(check):
    status, report = check("--rehearse", machine=dict(platform="vllm_fl.devices.cpu.platform.CPU"))
    assert (status, report["faults"]) == (1, ["no GPU was used"])


@pytest.mark.slow
def test_a_stage_that_hangs_is_ended_and_keeps_its_rows_and_the_next_ones_run(check, tmp_path):
    status, report = check("--minutes", "0.25", hangs="compiled+graphs --json")
    assert (status, report["faults"]) == (1, ["operators: out of time"])
    assert (len(report["operators"]), len(report["throughput"])) == (1, 2)
    (child,) = re.findall(r"CHILD (\d+)", (tmp_path / "log.txt").read_text())
    while (line := Path(f"/proc/{child}/cmdline")).exists() and line.read_text():
        time.sleep(0.1)


def test_an_unpacked_folder_has_our_code_and_entry_points(tmp_path):
    tarfile.open(tmp_path / "pack.tar.xz", "w:xz").close()
    (site := tmp_path / "site").mkdir()
    pack.unpack(tmp_path / "pack.tar.xz", site)
    code = (
        "from importlib.metadata import entry_points; import importlib.util as u\n"
        "for group in ('vllm.platform_plugins', 'vllm.general_plugins', 'patchkit.sets'):\n"
        "    (entry,) = entry_points(group=group); print(u.find_spec(entry.module).origin)"
    )
    origins = python("-S", "-c", code, cwd=tmp_path, PYTHONPATH=str(site)).stdout.split()
    assert [Path(origin).resolve().parent.name for origin in origins] == [
        "vllm_fl",
        "vllm_fl",
        "patches",
    ]


def test_everything_packed_is_pinned():
    lines = {path.name: path.read_text().splitlines() for path in ROOT.glob("constraints/*.txt")}
    pins = lines[f"vllm-{pack.RELEASE}.txt"] + lines["tools.txt"]
    packed = {line for line in lines["gpu-check.txt"] if not line.startswith("#")}
    assert packed <= {pin.partition("==")[0] for pin in pins}
    assert any(pin.startswith(f"torch=={pack.TORCH}.") for pin in pins)


@pytest.mark.parametrize(("options", "count"), [((), "2"), (("--gpu",), "0")])
def test_a_run_says_how_many_gpu_tests_it_left_out(tmp_path, options, count):
    hidden = "\ncuda.has_gpu = lambda: False\n"
    (tmp_path / "conftest.py").write_text((ROOT / "tests" / "conftest.py").read_text() + hidden)
    shutil.copy(ROOT / "tests" / "sitecustomize.py", tmp_path)
    needs_gpu = "@getattr(pytest.mark, 'gpu')\n"
    tests = f"{needs_gpu}def test_a(): ...\n{needs_gpu}def test_b(): ...\ndef test_c(): ...\n"
    (tmp_path / "test_some.py").write_text(f"import pytest\n{tests}")
    output = python("-m", "pytest", *options, cwd=tmp_path).stdout
    assert f"gpu tests left out: {count}" in output
    assert f"{2 if options else 1} passed" in output
