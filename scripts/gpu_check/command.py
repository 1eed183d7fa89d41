"""Runs the GPU's tests and benchmarks in under ten minutes, and writes a report.

It uses this Python if that has vLLM, FlagGems, pytest and vllm-fl; else the pack, if there is one;
else an environment that it builds first. The exit status is 0 only if every test passed and every
target was met on a GPU, 2 if the check could not run, and otherwise 1.
"""

from __future__ import annotations

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from gpu_check import HOME, ROOT, CheckError, pack
from gpu_check.report import Report
from gpu_check.stages import Stages
from vllm_fl.devices import cuda

_MARGIN = 0.95
"""The rest of the time is for stopping and cleaning up."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--pack", nargs="?", const="3.12", metavar="PYTHON", help=(
        f"only write the pack into {HOME.name}/, for an x86-64 machine with no network that has "
        f"torch {pack.TORCH} and this version of Python (default 3.12)"
    ))  # fmt: skip
    add("--report", type=Path, default=HOME / "report", metavar="FOLDER", help="where to write")
    add("--minutes", type=float, default=10, help="the time limit (default 10)")
    add("--rehearse", action="store_true", help="try the set-up on the CPU; this never passes")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error(f"--minutes must be above 0, not {args.minutes:g}")
    try:
        if args.pack:
            packed = pack.build(args.pack)
            print(f"{packed.relative_to(ROOT)}: {packed.stat().st_size / 2**20:.1f} MiB")
            return 0
        args.report.mkdir(parents=True, exist_ok=True)
        return _check(Report(args.report), args.minutes * 60 * _MARGIN, args.rehearse)
    except (CheckError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2


def _check(report: Report, seconds: float, rehearse: bool) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start = time.monotonic()
    report.write()  # an earlier pass must not outlive this start
    try:
        if not (rehearse or cuda.has_gpu()):
            raise CheckError("this machine has no NVIDIA GPU (see --pack and --rehearse)")
        with tempfile.TemporaryDirectory(prefix="fl-", ignore_cleanup_errors=True) as folder:
            python, archive = _environment()
            start, site = time.monotonic(), Path(folder, "site")
            if archive is not None:
                pack.unpack(archive, site)
            stages = Stages(report, python, Path(folder), start, seconds)
            stages.set_up(archive and site, "cpu" if rehearse else "cuda")
            if rehearse:
                report.machine["card"] = None
                stages.rehearse()
            else:
                stages.on_gpu()
        report.stopped = None
    except (CheckError, KeyboardInterrupt) as error:
        report.stopped = str(error) or "the check was interrupted"
    finally:
        report.seconds = round(time.monotonic() - start, 1)
        report.write()
    print(f"\n{report.markdown()}\nThis report and the log are in {report.folder}")
    return 2 if report.stopped else 1 if report.faults() else 0


def _environment() -> tuple[str, Path | None]:
    """A Python, and the pack that it needs."""
    if all(map(find_spec, ("vllm", "flag_gems", "pytest_timeout", "vllm_fl_patches"))):
        return sys.executable, None
    python_version = "{}.{}".format(*sys.version_info)
    if packs := sorted(HOME.glob(pack.path("*").name)):
        torch = metadata.version("torch") if find_spec("torch") else "none"
        if pack.path(python_version) in packs and torch.startswith(f"{pack.TORCH}."):
            return sys.executable, pack.path(python_version)
        print(
            f"{packs[0].name} with torch {pack.TORCH} does not suit Python {python_version} "
            f"with torch {torch}, so an environment is built instead"
        )
    built = subprocess.run([ROOT / "scripts" / "env", pack.RELEASE], stdout=subprocess.PIPE)
    if built.returncode:
        raise CheckError("no environment could be built; without a network, bring a --pack")
    return f"{built.stdout.decode().strip()}/bin/python", None
