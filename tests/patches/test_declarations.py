"""Our patch set as data: what it plans where, and what importing it costs."""

import importlib.metadata
import importlib.util
import json
import re
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from support.processes import python
from support.releases import NEWEST, OLDEST
from vllm_fl_patches import PATCHES

ROOT = Path(__file__).parents[2]


def plan(release, **environment):
    listed = python("-m", "patchkit", "list", "--json", "--host-version", release, **environment)
    assert listed.returncode == 0, listed.stderr
    return {patch["id"]: patch for patch in json.loads(listed.stdout)["patches"]}


def planned(release, **environment):
    return {
        id for id, patch in plan(release, **environment).items() if patch["status"] == "planned"
    }


def test_importing_us_loads_neither_vllm_nor_torch():
    script = "import sys, vllm_fl, vllm_fl_patches; print({'vllm', 'torch'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def test_nothing_of_ours_reads_the_v1_flag():
    assert [
        p.name for p in (ROOT / "vllm_fl").rglob("*.py") if "VLLM_USE_V1" in p.read_text()
    ] == []


def test_every_patch_is_guarded_and_says_when_it_can_go():
    assert [patch.id for patch in PATCHES if not (patch.guard and patch.remove_when)] == []


@pytest.mark.parametrize(
    ("release", "alias"),
    [
        ("0.11.0", set()),
        ("0.11.1", {"attention.enum-new-path"}),
        ("0.13.0", {"attention.enum-new-path"}),
        ("0.14.0", {"attention.enum-old-path"}),
    ],
)
def test_the_missing_enum_path_is_aliased_wherever_the_enum_exists(release, alias):
    ids = planned(release, VLLM_FL_PLATFORM="cpu")
    assert {id for id in ids if id.startswith("attention.enum")} == alias


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        (dict(VLLM_FL_PLATFORM=" OFF "), "VLLM_FL_PLATFORM is off"),
        (dict(VLLM_PLUGINS="ascend"), "VLLM_PLUGINS does not list fl"),
    ],
)
def test_nothing_is_planned_where_we_stay_inactive(environment, reason):
    patches = plan(NEWEST, **environment)
    assert {patch["status"] for patch in patches.values()} == {"skipped"}
    assert reason in patches["envs.use-v1"]["reason"]


def test_cuda_keeps_torch_and_the_runner_as_they_are():
    on_cpu, on_cuda = (planned("0.20.2", VLLM_FL_PLATFORM=device) for device in ("cpu", "cuda"))
    assert {"device.cuda-stream-class", "runner.slot-mapping", "envs.use-v1"} <= on_cpu
    assert "envs.use-v1" in on_cuda
    assert [id for id in on_cuda if id.startswith(("cpu.", "runner."))] == []


def test_the_lock_has_every_release_of_each_patch_that_it_has_at_all():
    """A release that it lacked would lose the patch, wherever the body differs."""
    locked = json.loads(PATCHES.lock_path.read_text())["sets"]["fl"]
    reviewed = {id: set().union(*symbols.values()) for id, symbols in locked.items()}
    releases = set().union(*reviewed.values())
    assert releases >= {OLDEST, NEWEST, "0.14.0", "0.20.1"}
    for id, found in reviewed.items():
        assert found == set(SpecifierSet(PATCHES[id].versions).filter(releases)), id


def test_the_plugin_asks_for_every_feature_that_a_patch_is_needed_for():
    source = "".join(path.read_text() for path in (ROOT / "vllm_fl").rglob("*.py"))
    names = {name.removesuffix(" without Triton") for p in PATCHES for name in p.needed_for}
    composed = ("model:", "layer:", "weight transfer by ")
    assert [n for n in names if f'"{n}"' not in source and not n.startswith(composed)] == []


@pytest.mark.vllm
def test_vllm_has_the_model_or_layer_that_a_patch_is_needed_for():
    root = Path(importlib.util.find_spec("vllm").origin).parent
    source = "".join(file.read_text() for file in root.rglob("*.py"))
    known = {f"layer:{name}" for name in re.findall(r"^class (\w+)", source, re.M)}
    known |= {f"model:{name}" for name in re.findall(r'^    "(\w+)": \(', source, re.M)}
    known.add("model:PhimoeForCausalLM")  # transformers' spelling, for the Transformers backend
    for id in planned(importlib.metadata.version("vllm"), VLLM_FL_PLATFORM="cpu"):
        names = {n.split()[0] for n in PATCHES[id].needed_for if n.startswith(("model:", "layer:"))}
        assert not names or names & known, id


@pytest.mark.vllm
def test_vllm_imports_no_replaced_kernel_by_name():
    """The fallbacks' patches leave such copies alone."""
    kernels = {patch.targets[0].name for patch in PATCHES if patch.id.startswith("runner.twin-")}
    root = Path(importlib.util.find_spec("vllm").origin).parent
    lists = (
        names
        for file in root.rglob("*.py")
        for names in re.findall(
            r"from vllm\.v1\.worker\.gpu\.\S+ import (\([^)]*|.*)", file.read_text()
        )
    )
    assert kernels and kernels.isdisjoint(re.findall(r"\w+", " ".join(lists)))
