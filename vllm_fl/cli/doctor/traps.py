"""The usual ways for an installation to be wrong, and the remedy for each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from importlib.metadata import requires
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from vllm_fl import _machine
from vllm_fl.cli.doctor.facts import Facts
from vllm_fl.compat import release
from vllm_fl.devices.ascend import chips

_CANN_LIBRARY = re.compile(r"lib(hccl|ascend\w*|acl\w*|ge_\w+|graph\w*)\.so")
_KERNEL_FOLDERS = {
    "310P": "ascend310p",
    "A2": "ascend910b",
    "A3": "ascend910_93",
    "A5": "ascend950",
}


class Finding(NamedTuple):
    kind: str
    problem: str
    remedy: str


def find(facts: Facts) -> list[Finding]:
    checks = (_missing, _cann, _cuda_torch, _versions, _other_chip, _platforms)
    findings = [finding for check in checks for finding in check(facts)]
    if facts.stage is not None and not findings:
        problem = f"could not {facts.stage}: {facts.error}"
        findings.append(Finding("start-up", problem, "correct that, or report it with this output"))
    return findings


def _missing(facts: Facts) -> Iterator[Finding]:
    if absent := [name for name in ("vllm", "torch") if not facts.versions[name]]:
        yield Finding(
            "not-installed",
            f"this environment lacks {' and '.join(absent)}",
            "pip install 'vllm-fl[vllm]', or on Ascend follow docs/ascend.md",
        )
    if _machine.npu_nodes() and not facts.versions["torch_npu"]:
        yield Finding(
            "no-torch-npu",
            "this machine has an NPU, and torch_npu is not installed",
            "install the torch-npu that has your torch's version",
        )
    if facts.npus == 0:
        yield Finding(
            "no-npu",
            "torch_npu finds no NPU",
            "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES; give a container /dev/davinci*, "
            "/dev/devmm_svm, /dev/hisi_hdc and the driver's folder",
        )


def _cann(facts: Facts) -> Iterator[Finding]:
    if library := _CANN_LIBRARY.search(facts.error):
        yield Finding(
            "no-cann",
            f"torch_npu is installed but cannot load CANN's {library[0]}, so torch does not import",
            "install CANN and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`; without an "
            "NPU, uninstall torch-npu or set TORCH_DEVICE_BACKEND_AUTOLOAD=0",
        )
    chip = chips.by_name(facts.soc or "")
    if facts.atb_missing and chip and chip.atb:
        yield Finding(
            "no-nnal",
            "torch_npu cannot load the ATB library, which has the attention and rotary operators",
            "install NNAL and run `source /usr/local/Ascend/nnal/atb/set_env.sh`",
        )


def _cuda_torch(facts: Facts) -> Iterator[Finding]:
    build = re.search(r"^cuda\b.*= *['\"]([\d.]+)", _read("torch", "version.py"), re.MULTILINE)
    if build and facts.versions["torch_npu"]:
        wanted = (facts.versions["torch"] or "").partition("+")[0]
        yield Finding(
            "cuda-torch",
            f"torch is built for CUDA {build[1]}, and torch_npu cannot load beside that",
            f"install the CPU build of torch {wanted}, and a vLLM built with "
            "VLLM_TARGET_DEVICE=empty; on a GPU machine, uninstall torch-npu",
        )


def _versions(facts: Facts) -> Iterator[Finding]:
    vllm, torch, npu = (_parse(facts.versions[name]) for name in ("vllm", "torch", "torch_npu"))
    if torch and npu and torch.release[:2] != npu.release[:2]:
        yield Finding(
            "version-mismatch",
            f"torch_npu {npu} is not made for torch {torch}",
            f"pip install 'torch-npu=={torch.major}.{torch.minor}.*'",
        )
    stated = _parse(facts.variables.get("VLLM_VERSION")) or vllm
    if stated and not release.OLDEST <= stated.release[:2] <= release.NEWEST:
        yield Finding(
            "version-mismatch",
            f"vllm-fl supports vLLM {release.SUPPORTED}, and this is vLLM {stated}",
            "install one of those; for a fork or a build without tags, set VLLM_VERSION",
        )
    for needed in map(Requirement, (requires("vllm") or []) if vllm and torch else []):
        applies = needed.name == "torch" and (not needed.marker or needed.marker.evaluate())
        if applies and not needed.specifier.contains(str(torch), prereleases=True):
            yield Finding(
                "version-mismatch",
                f"vLLM {vllm} needs torch{needed.specifier}, and this is torch {torch}",
                "install that torch, or the vLLM release that is made for yours",
            )


def _other_chip(facts: Facts) -> Iterator[Finding]:
    if (chip := chips.by_name(facts.soc or "")) is None:
        return
    wanted = _KERNEL_FOLDERS[chip.family]
    installed = sorted(folder.name for folder in _kernel_folders())
    if installed and wanted not in installed:
        yield Finding(
            "other-chip",
            f"CANN's operator binaries are for {', '.join(installed)}, and this is an {facts.soc}",
            f"install CANN's kernels package for {wanted}, or use the image for that chip",
        )
    record = re.search(r"__ *= *['\"]_?(\w+)", _read("vllm_ascend", "_build_info.py"))
    for what, target in (
        ("SOC_VERSION says that this image", facts.variables.get("SOC_VERSION")),
        ("vllm-ascend", record and record[1]),
    ):
        built = next((c for c in chips.KNOWN if c.family == target), chips.by_name(target or ""))
        if built not in (None, chip):
            yield Finding(
                "other-chip",
                f"{what} was built for {target}, and this is an {facts.soc}",
                "use the image for this chip; vllm-fl has no binaries, and needs no vllm-ascend",
            )


def _kernel_folders() -> list[Path]:
    home = _machine.cann_folder()
    operators = os.environ.get("ASCEND_OPP_PATH") or (home and home / "opp")
    return (
        list(Path(operators).glob("built-in/op_impl/ai_core/tbe/kernel/ascend*"))
        if operators
        else []
    )


def _platforms(facts: Facts) -> Iterator[Finding]:
    listed = facts.variables.get("VLLM_PLUGINS")
    loaded = [n for n in facts.other_platform_plugins if listed is None or n in listed.split(",")]
    ours_is_wanted = listed is None or "fl" in listed.split(",")
    if loaded and ours_is_wanted and not (facts.platform or "").startswith("vllm_fl."):
        yield Finding(
            "two-platforms",
            f"another platform plugin is installed ({', '.join(loaded)}), and vLLM runs only one",
            "set VLLM_PLUGINS=fl, or uninstall the other",
        )
    if facts.refused:
        yield Finding("refused", facts.reason, "correct or unset VLLM_FL_PLATFORM")


def _read(package: str, name: str) -> str:
    folder = _machine.package_folder(package)
    try:
        return (folder / name).read_text(errors="replace") if folder else ""
    except OSError:
        return ""


def _parse(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
