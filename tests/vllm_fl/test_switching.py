"""What someone who comes from vllm-plugin-FL is told as vLLM loads us. No vLLM is needed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vllm_fl
from support.processes import python
from support.releases import NEWEST
from vllm_fl import settings

# From its manual, vllm_fl/dispatch/README.md, and its utils.py.
THEIRS = """
    PREFER_ENABLED CONFIG PLATFORM PREFER STRICT PER_OP HOPPER_LONG_CONTEXT_OPT ALLOW_VENDORS
    DENY_VENDORS FLAGOS_WHITELIST FLAGOS_BLACKLIST FLAGOS_BLACKLIST_APPEND OOT_ENABLED OOT_WHITELIST
    OOT_BLACKLIST LOG_LEVEL DISPATCH_DEBUG PLUGIN_MODULES OP_CONFIG
"""
UNPREFIXED = ["USE_FLAGGEMS", "FLAGCX_PATH", "FLAGGEMS_ENABLE_OPLIST_PATH"]
REGISTER_WITH_A_CHILD = """
import multiprocessing, vllm_fl
vllm_fl.register(), vllm_fl.register()
child = multiprocessing.get_context("spawn").Process(target=vllm_fl.register)
child.start(), child.join()
raise SystemExit(child.exitcode)
"""


def warnings(**variables):
    process = python("-c", REGISTER_WITH_A_CHILD, VLLM_VERSION=NEWEST, **variables)
    assert process.returncode == 0, process.stderr
    # Where vLLM is absent, the engine also says that its patches have no target.
    return [line for line in process.stderr.splitlines() if "[patchkit " not in line]


def install(folder, name, plugin):
    record = folder / f"{name}-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{plugin}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def test_each_of_its_variables_is_read_or_gets_one_warning():
    names = [*(f"VLLM_FL_{name}" for name in THEIRS.split()), *UNPREFIXED]
    unread = sorted(set(names) - set(settings.READ))
    lines = warnings(VLLM_FL_PLATFORM="cpu", **dict.fromkeys(unread, "1"))
    said = [line.partition("vllm-fl does not read ")[2] for line in lines]
    assert said == [f"{name}: {settings.UNREAD[name]}" for name in unread]


def test_a_misspelt_variable_is_named():
    (line,) = warnings(VLLM_FL_PLATFORM="cpu", VLLM_FL_PERFER="vendor", VLLM_FL_LOG_LEVEL="")
    assert line.endswith("does not read VLLM_FL_PERFER: did you mean VLLM_FL_PREFER?")


def test_asking_for_flaggems_where_we_stay_inactive_warns_with_the_remedy(tmp_path):
    (tmp_path / "rival.py").write_text("def register(): return 'rival.Platform'")
    rival = install(tmp_path, "rival", "rival = rival:register") | {"VLLM_FL_PLATFORM": ""}
    (line,) = warnings(**rival, USE_FLAGGEMS="1", VLLM_FL_PREFER="flagos")
    assert "VLLM_PLUGINS=fl" in line
    assert line.endswith("nothing reads USE_FLAGGEMS or VLLM_FL_PREFER")
    assert warnings(**rival, USE_FLAGGEMS="0") == []
    assert warnings(USE_FLAGGEMS="1", VLLM_FL_PLATFORM="off") == []


def test_both_being_installed_is_said_at_the_start(tmp_path):
    both = install(tmp_path, "vllm_plugin_fl", "fl = vllm_fl:register")
    (line,) = warnings(**both, VLLM_FL_PLATFORM="cpu")
    assert "pip uninstall vllm-plugin-fl vllm-fl" in line


@pytest.mark.slow
@pytest.mark.parametrize("remains", ["its record", "its worker"])
def test_doctor_recognises_it(tmp_path, remains):
    # Without torch, the probe ends at once.
    (tmp_path / "torch.py").write_text("raise ImportError")
    plugin = "fl = vllm_fl:register" if remains == "its record" else ""
    variables = install(tmp_path, "vllm_plugin_fl", plugin)
    if remains == "its worker":
        shutil.copytree(Path(vllm_fl.__file__).parent, tmp_path / "vllm_fl")
        (tmp_path / "vllm_fl/worker").mkdir()
        (tmp_path / "vllm_fl/worker/__init__.py").touch()
    script = "from vllm_fl.cli import main; raise SystemExit(main())"
    process = python("-c", script, "doctor", "--json", cwd=tmp_path, **variables)
    findings = {finding["kind"]: finding for finding in json.loads(process.stdout)["findings"]}
    assert process.returncode == 1
    assert "vllm-plugin-FL" in findings["both-installed"]["problem"]
