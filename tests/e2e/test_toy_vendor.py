"""The example vendor, built and installed as a package of its own."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support import models
from support.processes import python, result

pytestmark = [pytest.mark.engine, pytest.mark.nightly(also_in_ci=["0.13.0"])]

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "toy_vendor"
UV = shutil.which("uv") or ROOT / ".venvs" / "uv" / "bin" / "uv"
PROMPTS = models.random_prompts(5, 40)
FL = ("-c", "from vllm_fl.cli import main; raise SystemExit(main())")
GENERATE = """
import json, sys
from support import engines

with engines.running_tiny(sys.argv[1]) as llm:
    tokens = engines.greedy(llm, json.loads(sys.argv[2]), 8)
    (patches,), (choices,) = map(llm.collective_rpc, ("probe_patches", "probe_operators"))
print("RESULT", json.dumps([tokens, patches, choices]))
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Its variables. A broken package lies beside it, and must cost nothing."""
    folder = tmp_path_factory.mktemp("toy")
    source, site = shutil.copytree(EXAMPLE, folder / "source"), folder / "site"
    install = [UV, "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([*install, site, source], check=True)
    record = site / "acme-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm_fl.devices]\nacme = acme_driver:Chip\n")
    return dict(
        PYTHONPATH=os.pathsep.join([str(site), os.environ["PYTHONPATH"]]),
        TOY_CHIPS="1",
        VLLM_FL_PREFER="vendor",
        VLLM_CACHE_ROOT=str(folder),
    )


def test_it_stays_small():
    files = [EXAMPLE / "pyproject.toml", *(EXAMPLE / "toy_vendor").glob("*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 200


def test_it_generates_transformers_tokens(toy, tmp_path):
    model = models.tiny("llama", tmp_path)
    # In one process, which saves a start. Ranks and cores in others have tests of their own.
    inside = dict(VLLM_ENABLE_V1_MULTIPROCESSING="0", PATCHKIT_STRICT="1")
    process = python("-c", GENERATE, model, json.dumps(PROMPTS), **toy, **inside)
    tokens, patches, choices = result(process)
    assert tokens == models.Reference(model).greedy(PROMPTS, 8)
    assert {row["op"] for row in choices if row["backend"] == "vendor"} == {"silu_and_mul"}
    assert {"attention", "linear"} <= {row["op"] for row in choices}
    applied = {id for id, status in patches.items() if status == "applied"}
    assert {"toy.dense-logits", "device.cuda-stream-class"} <= applied
    assert ("runner.top-k-top-p" in applied) == (version("vllm") != "0.13.0")  # it has no kernel
    assert [id for id in applied if id.startswith(("cpu.", "npu."))] == []
    assert "the device package 'acme' (acme_driver:Chip) is broken" in process.stderr


def test_list_plans_its_patch_only_where_its_chip_is(toy):
    def status(chips):
        listed = python("-m", "patchkit", "list", "--json", **toy | dict(TOY_CHIPS=chips))
        return {row["id"]: row["status"] for row in json.loads(listed.stdout)["patches"]}

    assert [status(chips)["toy.dense-logits"] for chips in "10"] == ["planned", "skipped"]


def test_ops_and_selftest_try_its_kernel(toy):
    both = "import vllm_fl.cli as c; [c.main([n, '--hidden-size=64']) for n in ('ops', 'selftest')]"
    output = python("-c", both, **toy).stdout
    assert output.startswith("Toy T1, eager mode")
    assert "silu_and_mul(float32, size=256): vendor" in output
    assert "passed  vendor  silu_and_mul(float32, size=256)" in output
    assert output.endswith("Toy T1: 1 passed, 0 failed, 1 skipped\n")


def test_doctor_shows_it_and_names_the_broken_package(toy):
    report = json.loads(python(*FL, "doctor", "--json", **toy | dict(TOY_CHIPS="one")).stdout)
    assert (report["device"], report["versions"]["Toy driver"]) == ("Toy T1", "1.0")
    assert (report["devices"]["toy"], report["operators"]["silu_and_mul"]) == ("present", "vendor")
    assert "toy.dense-logits" in {row["id"] for row in report["patches"]}
    problems = {finding["kind"]: finding["problem"] for finding in report["findings"]}
    assert list(problems) == ["toy-count", "broken-device"]
    assert "No module named 'acme_driver'" in problems["broken-device"]
