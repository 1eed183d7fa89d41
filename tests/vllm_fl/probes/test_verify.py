"""``patchkit verify`` on our own set: every probe passes with its patch, and fails without it."""

import json
import sys

import pytest

from support import npu, processes
from support.releases import NEWEST
from vllm_fl.support import releases
from vllm_fl_patches import PATCHES

pytestmark = [pytest.mark.engine, pytest.mark.timeout(3000)]


def proven(*globs, executable=sys.executable, **variables):
    command = ["-m", "patchkit", "verify", "--set", "fl", "--json", "--timeout", "400"]
    process = processes.python(*command, *globs, executable=executable, **variables)
    assert process.stdout, process.stderr
    report = json.loads(process.stdout)
    assert [point for point in report["entry_points"] if point["error"]] == []
    assert [row for row in report["results"] if row["verdict"] in ("failed", "unneeded")] == []
    assert process.returncode == 0 and report["entry_points"]
    return {row["id"] for row in report["results"] if row["verdict"] == "proven"}


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_two_patches_on_the_cpu():
    ids = {"moe.experts", "runner.twin-penalties"}
    in_range = {"moe.experts"} if releases.has_v1_runner() else ids
    assert proven(*ids, VLLM_FL_PLATFORM="cpu") == in_range


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_on_the_cpu():
    found = proven(VLLM_FL_PLATFORM="cpu")
    assert {"cpu.matrix-product", "moe.experts", "recurrent.mamba2"} <= found
    fallbacks = {p.id for p in PATCHES if p.id.startswith("runner.twin-")}
    assert fallbacks <= found or releases.has_v1_runner()


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_on_ascend():
    found = proven("npu.*", executable=npu.python(), **npu.environment("A2"))
    assert {"npu.top-k-top-p", "npu.exact-gelu"} <= found
