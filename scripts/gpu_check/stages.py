"""The stages. Compiling shares the machine with the tests; what is timed has it to itself."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check import ROOT, CheckError, jobs
from gpu_check.jobs import PASSED, Job
from gpu_check.report import Report, Row
from vllm_fl.cli.engine_selftest import MODELS

# When each must end, as a share of the whole time. What one leaves over goes to the next.
_SET_UP, _TESTS, _OPERATORS, _DENSE, _END = 0.2, 0.47, 0.62, 0.81, 1.0
_OPERATOR_MODES = ("eager", "graphs", "compiled+graphs")
_TEST_GIB, _COMPARISON_GIB = 4, 24
_COMMAND = "from vllm_fl.cli import main; raise SystemExit(main())"  # a pack installs no script


class Stages:
    def __init__(
        self, report: Report, python: str, scratch: Path, start: float, seconds: float
    ) -> None:
        self._report, self._python, self._scratch = report, python, scratch
        self._start, self._seconds = start, seconds
        self._environment = os.environ | {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "VLLM_CACHE_ROOT": str(scratch / "cache"),
        }

    def set_up(self, site: Path | None, platform: str) -> None:
        self._environment["VLLM_FL_PLATFORM"] = platform
        paths = filter(None, [ROOT, site, os.getenv("PYTHONPATH")])
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        if site is not None:
            # Not a stage: a few packages hold files that are no valid Python.
            self._run([self._job("", "-m", "compileall", "-qq", "-j0", str(site))], _SET_UP)
        facts = self._scratch / "machine.json"
        probe = self._job("import vLLM", "scripts/gpu_check/probe.py", str(facts))
        files = [
            str(path.relative_to(ROOT))
            for path in sorted((ROOT / "tests").rglob("test_*.py"))
            if "mark.gpu" in path.read_text()
        ]
        collect = self._pytest("collect the tests", "--collect-only", *files)
        self._report.stages += [probe, collect]
        self._run([probe, collect], _SET_UP, at_once=2)
        names = collect.output.splitlines() if collect.status == PASSED else []
        self._report.tests = [
            self._pytest(name, name) for name in names if name.partition("::")[0] in files
        ]
        if probe.status != PASSED:
            cause = probe.output.strip().rpartition("\n")[2] or probe.status
            raise CheckError(f"vLLM did not start with the plugin ({cause})")
        self._report.machine |= json.loads(facts.read_text())
        if not self._report.machine["platform"].startswith(f"vllm_fl.devices.{platform}"):
            raise CheckError(f"vLLM took the platform {self._report.machine['platform']}")

    def on_gpu(self) -> None:
        if not self._report.machine["card"]:
            raise CheckError("torch cannot use this machine's GPU; check its build and the driver")
        memory = self._report.machine["GiB"]
        at_once = max(1, min(len(os.sched_getaffinity(0)), memory // _TEST_GIB))
        operators = self._operators(*_OPERATOR_MODES)
        options = ("--moe-layers", "4", "--modes-at-once", str(max(1, memory // _COMPARISON_GIB)))
        dense, moe = (self._throughput(model, *options) for model in ("dense", "moe"))
        engines = list(map(self._engines, MODELS))
        self._report.stages += [*engines, operators, dense, moe]

        # These only fill the compilers' caches, where there is room beside the tests.
        warming = [self._job("", "benchmarks/operators.py", mode) for mode in _OPERATOR_MODES]
        if memory >= 3 * _COMPARISON_GIB:
            warming += [
                self._throughput(model, *options, "--modes", "default", "--rounds", "0")
                for model in ("dense", "moe")
            ]
        room = max(0, at_once - len(self._report.tests) - len(engines))
        self._run([*engines, *self._report.tests, *warming[:room]], _TESTS, at_once)
        shutil.rmtree(self._scratch / "cache" / "fl_ops", ignore_errors=True)  # timed in a crowd

        for job, share in ((operators, _OPERATORS), (dense, _DENSE), (moe, _END)):
            self._run([job], share)

    def rehearse(self) -> None:
        """The benchmarks' own code, on the CPU and at a size that suits it."""
        small = ("--modes", "eager", "--rounds", "1", "--platform", "cpu")
        benchmarks = [
            self._engines("dense"),
            self._operators("eager", "--hidden-size", "64"),
            self._throughput("tiny", *small),
        ]
        self._report.stages += benchmarks
        self._run(benchmarks, _END)

    def _engines(self, model: str) -> Job:
        report = str(self._report.folder.absolute() / f"selftest-{model}.json")
        options = "selftest", "--engine", "--model", model, "--report", report
        return self._job(f"selftest, {model}", "-c", _COMMAND, *options)

    def _operators(self, *options: str) -> Job:
        rows = str(self._scratch / "operators")
        return self._job("operators", "benchmarks/operators.py", *options, "--json", rows)

    def _throughput(self, model: str, *options: str) -> Job:
        arguments = ["--models", model, "--contestants", "ours", "torch", *options]
        arguments += ["--json", str(self._scratch / "throughput")]
        return self._job(f"throughput, {model}", "benchmarks/throughput.py", *arguments)

    def _pytest(self, name: str, *arguments: str) -> Job:
        options = ("--gpu", "--full", "-q", "-p", "no:cacheprovider")
        return self._job(name, "-m", "pytest", *options, *arguments)

    def _job(self, name: str, *arguments: str) -> Job:
        return Job(name, [self._python, *arguments])

    def _run(self, batch: Sequence[Job], share: float, at_once: int = 1) -> None:
        if names := [job.name for job in batch if job.name]:
            what = ", ".join(names) if len(names) < 3 else f"{len(names)} jobs"
            print(f"{time.monotonic() - self._start:4.0f} s  {what}", flush=True)
        try:
            jobs.run(batch, self._environment, self._start + share * self._seconds, at_once)
        finally:
            self._report.operators = _rows(self._scratch / "operators")
            self._report.throughput = _rows(self._scratch / "throughput")
            self._report.write()


def _rows(path: Path) -> list[Row]:
    """The whole lines that a benchmark has written so far."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
