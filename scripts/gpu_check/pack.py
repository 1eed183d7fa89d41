"""vLLM without its kernels, FlagGems and pytest, in one file for a machine with no network."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from gpu_check import HOME, ROOT, CheckError

RELEASE = "0.20.2"
TORCH = "2.11"
_CONSTRAINTS = ROOT / "constraints"
# vLLM's kernels, and what is large and never read here.
_LEFT_OUT = (
    "vllm/*.so",
    "vllm/third_party/deep_gemm",
    "*.a",
    "mistral_common/data/tekken_*",
    "bin",
)


def path(python_version: str) -> Path:
    return HOME / f"pack-python{python_version}.tar.xz"


def build(python_version: str) -> Path:
    HOME.mkdir(exist_ok=True)
    target = path(python_version)
    with tempfile.TemporaryDirectory() as folder:
        command = [_uv(), "pip", "install", "--quiet", "--no-deps", "--target", folder]
        command += ["--python", sys.executable, "--python-version", python_version]
        command += ["--python-platform", "x86_64-manylinux_2_35", "--only-binary", ":all:"]
        command += ["--requirement", str(_CONSTRAINTS / "gpu-check.txt")]
        for pins in (f"vllm-{RELEASE}.txt", "tools.txt"):
            command += ["--constraint", str(_CONSTRAINTS / pins)]
        if subprocess.run(command).returncode:
            raise CheckError(f"the packages for Python {python_version} could not be fetched")
        partial = target.with_suffix(".partial")
        with tarfile.open(partial, "w:xz") as archive:
            for entry in sorted(Path(folder).iterdir()):
                archive.add(entry, entry.name, filter=_wanted)
    return partial.replace(target)


def _wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if any(fnmatch(member.name, pattern) for pattern in _LEFT_OUT) else member


def _uv() -> str:
    own = ROOT / ".venvs" / "uv" / "bin" / "uv"
    if not (shutil.which("uv") or own.exists()):
        subprocess.run([ROOT / "scripts" / "env", "dev"], stdout=subprocess.DEVNULL)
    if not (found := shutil.which("uv") or shutil.which(own)):
        raise CheckError("packing needs uv, which could not be installed")
    return found


def unpack(archive: Path, site: Path) -> None:
    """Fill a folder for ``PYTHONPATH``. Our own code is linked, so an edit needs no new pack."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:  # not at the top: a Python 3.10 with a vLLM of its own needs no pack
        import tomli as tomllib

    try:
        with tarfile.open(archive) as packed:
            packed.extractall(site, filter="data")
    except (tarfile.TarError, EOFError, OSError) as error:
        raise CheckError(f"{archive} cannot be unpacked ({error}); run --pack again") from None
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        (site / package).symlink_to(ROOT / folder)
    project = settings["project"]
    name, version = project["name"], project["version"]
    metadata = site / f"{name.replace('-', '_')}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
