"""Which patches go out together, on every release."""

import fnmatch
import json
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from patchkit._cli import main
from support.releases import NEWEST
from vllm_fl_patches import PATCHES

RELEASES = (Path(__file__).parents[2] / "constraints" / "sweep.txt").read_text().split()
CORE = "core.* weights.health* weights.halt* weights.relay"


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(release, disable="", device="cpu"):
        monkeypatch.setenv("VLLM_FL_PLATFORM", device)
        monkeypatch.setenv("PATCHKIT_DISABLE", disable)
        main(["list", "--json", "--host-version", release])
        rows = json.loads(capsys.readouterr().out)["patches"]
        return {row["id"] for row in rows if row["status"] == "planned"}

    monkeypatch.setattr("vllm_fl._selection._decided", None)
    return run


def matching(ids, globs):
    return {id for glob in globs.split() for id in fnmatch.filter(ids, glob)}


@pytest.mark.parametrize("release", RELEASES)
def test_no_tie_keeps_a_patch_out_of_its_own_range(plan, release):
    in_range = {patch.id for patch in PATCHES if release in SpecifierSet(patch.versions)}
    for device, own in (("cpu", "cpu.*"), ("ascend", "npu.*")):
        tied = f"weights.* models.* runner.* core.* device.[act]* {own}"
        assert matching(plan(release, device=device), tied) == matching(in_range, tied)


@pytest.mark.parametrize(
    ("disabled", "lost"),
    [
        ("weights.nccl-engine", "weights.nccl-*"),
        ("weights.ipc-engine", "weights.ipc-*"),
        ("core.calls", CORE),
        ("core.queued-step", CORE),
        ("weights.health-calls", "weights.health*"),
        ("models.logits-processor", "models.logits-* models.compute-logits"),
        ("device.cuda-stream-class", "device.cuda-*stream*"),
        ("device.torch-stream-class", "device.torch-stream-class device.accelerator-set-stream"),
        ("npu.sampler-batch", "npu.sampler-*"),
    ],
)
def test_a_disabled_patch_takes_along_those_that_need_it(plan, disabled, lost):
    for release in ("0.16.0", "0.20.2", "0.27.1", NEWEST):
        device = "ascend" if disabled.startswith("npu.") else "cpu"
        whole = plan(release, device=device)
        assert whole - plan(release, disabled, device) == matching(whole, lost)
