"""Ascend's patches can be planned on any machine."""

import json

import pytest

from support import processes
from support.releases import NEWEST
from vllm_fl.devices.ascend import chips


def listed(platform, release):
    arguments = ("-m", "patchkit", "list", "--json", "--host-version", release)
    process = processes.python(*arguments, VLLM_FL_PLATFORM=platform)
    assert process.returncode == 0, process.stderr
    rows = json.loads(process.stdout)["patches"]
    return {row["id"]: row for row in rows if row["id"].startswith("npu.")}


@pytest.mark.parametrize(
    ("release", "cache"), [("0.13.0", "npu.310p-cache-layers"), (NEWEST, "npu.310p-cache-buffer")]
)
def test_planned_for_ascend(release, cache):
    rows = listed("ascend", release)
    planned = {name for name, row in rows.items() if row["status"] == "planned"}
    assert {"npu.310p-broadcast", "npu.310p-all-reduce", cache} <= planned
    assert all(rows[name]["versions"] for name in rows.keys() - planned)


def test_skipped_for_the_cpu():
    rows = listed("cpu", NEWEST)
    assert {row["status"] for row in rows.values()} == {"skipped"}
    assert "the device is cpu" in rows["npu.310p-broadcast"]["reason"]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Ascend310P3", "310P"),
        ("ascend310p1", "310P"),
        ("Ascend910B2C", "A2"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9362", "A3"),
        ("Ascend950PR_9599", "A5"),
        ("Ascend910B", None),
        ("Ascend310B1", None),
    ],
)
def test_chips_are_known_by_name(name, family):
    assert getattr(chips.by_name(name), "family", None) == family
