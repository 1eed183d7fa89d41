"""``vllm-fl doctor`` on installations that are wrong in the usual ways."""

import json
import os
import re
from importlib.metadata import version

import pytest

from support import npu, processes

pytestmark = pytest.mark.vllm

MAIN = "from vllm_fl.cli import main; raise SystemExit(main())"
BACKEND = "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"


def install(folder, name, release, source, entry_points=""):
    record = folder / f"{name}-{release}.dist-info"
    for path, text in {
        folder / name / "__init__.py": source,
        record / "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n",
        record / "entry_points.txt": entry_points,
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def doctor(**variables):
    process = processes.python("-c", MAIN, "doctor", "--json", **variables)
    report = json.loads(process.stdout)
    assert process.returncode == bool(report["findings"])
    advice = {}
    for finding in report["findings"]:
        advice.setdefault(finding["kind"], []).append(f"{finding['problem']}: {finding['remedy']}")
    return report, {kind: "\n".join(lines) for kind, lines in advice.items()}


def test_a_sound_installation():
    process = processes.python("-c", MAIN, "doctor", VLLM_FL_PLATFORM="cpu", VLLM_API_KEY="secret")
    assert process.returncode == 0, process.stdout
    for text in (
        version("vllm"),
        "CPUPlatform",
        "planned",
        "float32",
        "rms_norm",
        "No problem found",
    ):
        assert text in process.stdout
    assert len(process.stdout.splitlines()) <= 24
    assert "secret" not in process.stdout


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_the_patches_that_a_feature_lacks_are_named():
    disabled = "runner.*,recurrent.mamba2,envs.use-v1"
    _, advice = doctor(VLLM_FL_PLATFORM="cpu", PATCHKIT_DISABLE=disabled)
    problems = advice.pop("missing-patch")
    assert re.search(r"^(serving|sampling) needs the patch(es)? runner\.", problems, re.MULTILINE)
    assert "layer:MambaMixer2 needs the patch recurrent.mamba2 (disabled" in problems
    assert not advice and "use-v1" not in problems and "twin-min-p" not in problems


def test_torch_npu_without_cann_and_for_another_torch(tmp_path):
    source = "import ctypes; ctypes.CDLL('libhccl.so')"
    report, advice = doctor(**install(tmp_path, "torch_npu", "2.7.1", source, BACKEND))
    assert report["stage"] == "import torch"
    assert report["versions"]["vllm"] == version("vllm")
    assert report["patches"]
    assert "set_env.sh" in advice["no-cann"]
    assert "torch_npu 2.7.1 is not made for torch" in advice["version-mismatch"]


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_a_cuda_torch_beside_torch_npu_that_aborts(tmp_path):
    source = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    report, advice = doctor(**install(tmp_path, "torch_npu", version("torch"), source, BACKEND))
    assert "ended with status -6" in report["error"]
    assert list(advice) == ["cuda-torch"]
    assert "install the CPU build of torch" in advice["cuda-torch"]


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_an_ascend_installation_that_follows_the_manual_is_sound():
    report, advice = doctor(executable=npu.python(), **npu.environment("A2"))
    assert advice == {}
    assert report["platform"].endswith("NPUPlatform")


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_the_real_wheel_without_cann():
    report, advice = doctor(executable=npu.python())
    assert report["stage"] == "import torch"
    assert "set_env.sh" in advice["no-cann"]


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_binaries_for_another_chip(tmp_path):
    (tmp_path / "opp/built-in/op_impl/ai_core/tbe/kernel/ascend910b").mkdir(parents=True)
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text(
        "arch=aarch64\nversion=8.5.0"
    )
    for part in ("compiler", "runtime"):
        (tmp_path / part).mkdir()
    image = dict(
        ASCEND_HOME_PATH=str(tmp_path), ASCEND_OPP_PATH=f"{tmp_path}/opp", SOC_VERSION="ascend910b1"
    )
    report, advice = doctor(executable=npu.python(), **npu.environment("310P") | image)
    assert report["device"] == "Ascend310P3 (310P profile, CANN 8.5.0)"
    assert report["platform"].endswith("NPUPlatform")
    assert "are for ascend910b, and this is an Ascend310P3" in advice["other-chip"]
    assert "built for ascend910b1" in advice["other-chip"]


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_two_platform_plugins(tmp_path):
    source = "def register(): return 'vllm.platforms.interface.UnspecifiedPlatform'"
    entry = "[vllm.platform_plugins]\nrival = rival:register\n"
    _, advice = doctor(**install(tmp_path, "rival", "1.0", source, entry))
    assert list(advice) == ["two-platforms"]
    assert "(rival)" in advice["two-platforms"]
    assert "VLLM_PLUGINS=fl" in advice["two-platforms"]
