"""Which device package is chosen, and what becomes of a broken one. No vLLM is needed."""

import json
import os

import pytest

from support.processes import python
from support.releases import NEWEST

CHOOSE = """
import json, vllm_fl
from vllm_fl import _selection
print(json.dumps([vllm_fl.register(), _selection.current().reason]))
"""
SOUND = """
from vllm_fl.device import Vendor
class Chip(Vendor):
    def platform(self): return "acme.Platform"
    def present(self): return "an Acme chip is present"
"""
CPU = "vllm_fl.devices.cpu.platform.CPUPlatform"
REFUSED = "vllm_fl.platforms.base.RefusedPlatform"


@pytest.fixture
def choose(tmp_path):
    def run(source, name="acme", **variables):
        record = tmp_path / "acme-1.dist-info"
        record.mkdir(exist_ok=True)
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[vllm_fl.devices]\n{name} = acme:Chip\n")
        (tmp_path / "acme.py").write_text(source)
        path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
        quiet = dict(VLLM_VERSION=NEWEST, VLLM_FL_PLATFORM="", CUDA_VISIBLE_DEVICES="")
        process = python(
            "-B", "-c", CHOOSE, PYTHONPATH=path, VLLM_PLUGINS="fl", **quiet | variables
        )
        assert process.returncode == 0, process.stderr
        return *json.loads(process.stdout), process.stderr

    return run


def test_a_chip_that_is_present_outranks_the_cpu_unless_that_is_asked_for(choose):
    assert choose(SOUND)[:2] == ("acme.Platform", "an Acme chip is present")
    assert choose(SOUND, VLLM_FL_PLATFORM="cpu")[0] == CPU
    assert choose(SOUND, VLLM_FL_PLATFORM="ACME")[0] == "acme.Platform"
    assert "none of auto, acme, ascend, cuda, cpu, off" in choose(SOUND, VLLM_FL_PLATFORM="a")[1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import acme_driver", "No module named 'acme_driver'"),
        ("raise SystemExit('no driver')", "SystemExit: no driver"),
        ("Chip = 3", "no subclass of vllm_fl.device.Vendor"),
        ("from vllm_fl.device import Vendor\nclass Chip(Vendor): ...", "abstract"),
        (f"{SOUND}    priority = 'high'", "its priority is 'high'"),
        (f"{SOUND}    transports = None", "its transports"),
        (f"{SOUND}    def present(self): raise OSError('no bus')", "OSError: no bus"),
    ],
)
def test_a_broken_package_is_named_once_and_the_rest_work(choose, source, cause):
    platform, _, log = choose(source)
    assert platform == CPU
    (line,) = [line for line in log.splitlines() if "the device package 'acme'" in line]
    assert cause in line


@pytest.mark.parametrize(
    "source", ["raise OSError('no bus')", f"{SOUND}    def platform(self): raise OSError('no bus')"]
)
def test_asking_for_a_broken_package_stops_the_start(choose, source):
    platform, reason, _ = choose(source, VLLM_FL_PLATFORM="acme")
    assert platform == REFUSED
    assert "the device package 'acme'" in reason
    assert "no bus" in reason


@pytest.mark.parametrize("name", ["cpu", "auto"])
def test_no_package_takes_one_of_our_names(choose, name):
    platform, _, log = choose(SOUND, name)
    assert platform == CPU
    assert f"the name {name!r} is taken" in log
