"""The checks of ``vllm-fl doctor`` for an Ascend installation, each with its remedy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_fl import _machine
from vllm_fl.device import Facts, Finding
from vllm_fl.devices.ascend import chips

_CANN_LIBRARY = re.compile(r"lib(hccl|ascend\w*|acl\w*|ge_\w+|graph\w*)\.so")
_KERNEL_FOLDERS = {
    "310P": "ascend310p",
    "A2": "ascend910b",
    "A3": "ascend910_93",
    "A5": "ascend950",
}


def find(facts: Facts) -> Iterator[Finding]:
    """Yield the problems of this Ascend installation."""
    for check in (_missing, _cann, _cuda_torch, _other_torch, _other_chip):
        yield from check(facts)


def _missing(facts: Facts) -> Iterator[Finding]:
    if chips.npu_nodes() and not facts.versions["torch_npu"]:
        yield Finding(
            "no-torch-npu",
            "this machine has an NPU, and torch_npu is not installed",
            "install the torch-npu that has your torch's version",
        )
    if facts.hardware["npus"] == 0:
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
    chip = chips.by_name(facts.hardware["soc"] or "")
    if facts.hardware["atb_missing"] and chip and chip.atb:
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


def _other_torch(facts: Facts) -> Iterator[Finding]:
    torch, npu = (_machine.parse_version(facts.versions[name]) for name in ("torch", "torch_npu"))
    if torch and npu and torch.release[:2] != npu.release[:2]:
        yield Finding(
            "version-mismatch",
            f"torch_npu {npu} is not made for torch {torch}",
            f"pip install 'torch-npu=={torch.major}.{torch.minor}.*'",
        )


def _other_chip(facts: Facts) -> Iterator[Finding]:
    soc = facts.hardware["soc"]
    if (chip := chips.by_name(soc or "")) is None:
        return
    wanted = _KERNEL_FOLDERS[chip.family]
    installed = sorted(folder.name for folder in _kernel_folders())
    if installed and wanted not in installed:
        yield Finding(
            "other-chip",
            f"CANN's operator binaries are for {', '.join(installed)}, and this is an {soc}",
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
                f"{what} was built for {target}, and this is an {soc}",
                "use the image for this chip; vllm-fl has no binaries, and needs no vllm-ascend",
            )


def _kernel_folders() -> list[Path]:
    home = chips.cann_folder()
    operators = os.environ.get("ASCEND_OPP_PATH") or (home and home / "opp")
    return (
        list(Path(operators).glob("built-in/op_impl/ai_core/tbe/kernel/ascend*"))
        if operators
        else []
    )


def _read(package: str, name: str) -> str:
    folder = _machine.package_folder(package)
    try:
        return (folder / name).read_text(errors="replace") if folder else ""
    except OSError:
        return ""
