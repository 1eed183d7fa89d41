"""Which platform real vLLM ends up on, in a fresh interpreter each time."""

import os
from importlib.metadata import version

import pytest

from support.processes import python, result
from support.releases import NEWEST

pytestmark = pytest.mark.vllm

RIVAL = """
from vllm.platforms.interface import Platform, PlatformEnum

class RivalPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

def register():
    return "rival.RivalPlatform"
"""


def resolve(*arguments, **environment):
    return python("-m", "support.resolution", *arguments, **environment)


def install(folder, name, release, entry_points=""):
    metadata = folder / f"{name}-{release}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.fixture
def rival(tmp_path):
    (tmp_path / "rival.py").write_text(RIVAL)
    return install(tmp_path, "rival", "1", "[vllm.platform_plugins]\nrival = rival:register\n")


@pytest.fixture
def cpu_build(tmp_path):
    """vLLM knows its CPU build by the label in its version, and then drives the machine itself."""
    return install(tmp_path, "vllm", f"{version('vllm')}+cpu")


def assert_untouched(facts, platform):
    assert (facts["platform"], facts["patched"], facts["use_v1"]) == (platform, False, None)
    assert facts["enums"].startswith("ModuleNotFoundError")


def test_both_enum_paths_import_from_register_on():
    assert result(resolve()) == {
        "platform": "CPUPlatform",
        "at_register": ["the same"],
        "enums": "the same",
        "use_v1": True,
        "patched": True,
    }


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_importing_vllm_first_gives_the_same_platform():
    facts = result(resolve("vllm-first"))
    assert (facts["platform"], facts["enums"]) == ("CPUPlatform", "the same")


@pytest.mark.releases("<0.14")
def test_disabling_the_enum_patch_brings_the_error_back():
    facts = result(resolve(PATCHKIT_DISABLE="attention.enum-*"))
    assert facts["platform"] == "CPUPlatform"
    assert facts["enums"].endswith("No module named 'vllm.v1.attention.backends.registry'")


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
def test_we_stay_inactive_for_another_plugin_and_say_how_to_choose_us(rival):
    process = resolve(VLLM_FL_PLATFORM="cpu", **rival)
    assert_untouched(result(process), "RivalPlatform")
    assert process.stderr.count("VLLM_FL_PLATFORM cannot override that, but VLLM_PLUGINS=fl") == 1


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_vllm_plugins_chooses_us_beside_another_plugin(rival):
    assert result(resolve(VLLM_PLUGINS="fl", **rival))["platform"] == "CPUPlatform"


@pytest.mark.nightly(also_in_ci=["0.20.2", NEWEST])
def test_we_stay_inactive_where_stock_vllm_drives_the_machine(cpu_build):
    assert_untouched(result(resolve(**cpu_build)), "CpuPlatform")


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_asking_for_us_outranks_stock_vllm(cpu_build):
    assert result(resolve(VLLM_FL_PLATFORM="cpu", **cpu_build))["platform"] == "CPUPlatform"


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_a_misspelt_platform_stops_the_start():
    process = resolve(VLLM_FL_PLATFORM="asend")
    assert process.returncode == 1
    assert "VLLM_FL_PLATFORM='asend' is none of auto, ascend, cuda, cpu, off" in process.stderr
