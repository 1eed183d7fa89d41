"""What the check found, judged against the targets. Whatever did not run counts against it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.jobs import PASSED, Job

OPERATOR_TARGET = 1.05
"""Our time over the best back end's, at most."""

THROUGHPUT_TARGET = 1.3
"""Our tokens per second over those of torch alone, at least."""

MET, MISSED, ALONE = "met", "missed", "no rival"
_LOG_BYTES = 200_000

Row = dict[str, Any]


@dataclass
class Report:
    folder: Path
    machine: Row = field(default_factory=dict)
    stopped: str | None = "the check did not finish"
    seconds: float = 0
    stages: list[Job] = field(default_factory=list)
    tests: list[Job] = field(default_factory=list)
    operators: list[Row] = field(default_factory=list)
    throughput: list[Row] = field(default_factory=list)

    def faults(self) -> list[str]:
        found = [self.stopped] if self.stopped else []
        found += [f"{job.name}: {job.status}" for job in self.stages if job.status != PASSED]
        if not self.machine.get("card"):
            return [*found, "no GPU was used"]
        judged = {
            "tests": [job.status for job in self.tests],
            "operators": [v for v in map(_operator_verdict, self.operators) if v != ALONE],
            "throughput": [_throughput_verdict(row) for row in self.throughput],
        }
        for name, verdicts in judged.items():
            if not verdicts:
                found.append(f"{name}: nothing to judge")
            elif short := sum(verdict not in (PASSED, MET) for verdict in verdicts):
                found.append(f"{name}: {short} of {len(verdicts)} fall short")
        return found

    def write(self) -> None:
        content = {
            "schema": 1,
            "passed": not self.faults(),
            "faults": self.faults(),
            "seconds": self.seconds,
            "machine": self.machine,
            "stages": {job.name: job.status for job in self.stages},
            "tests": {job.name: job.status for job in self.tests},
            "operators": [row | {"target": _operator_verdict(row)} for row in self.operators],
            "throughput": [row | {"target": _throughput_verdict(row)} for row in self.throughput],
        }
        logs = (
            f"==== {job.name}\n{job.output[-_LOG_BYTES:]}\n" for job in self.stages + self.tests
        )
        (self.folder / "report.json").write_text(json.dumps(content, indent=1))
        (self.folder / "report.md").write_text(self.markdown())
        (self.folder / "log.txt").write_text("".join(logs))

    def markdown(self) -> str:
        faults = self.faults()
        verdict = f"**Not passed:** {'; '.join(faults)}." if faults else "**Passed.**"
        jobs = ["Status", "Seconds"]
        parts = [
            f"# GPU check\n\n{verdict} It took {self.seconds:.0f} s.",
            _table("Machine", ["", ""], self.machine.items()),
            _table("Stages", ["Stage", *jobs], map(_job_cells, self.stages)),
            _table("Tests", ["Test", *jobs], map(_job_cells, self.tests)),
            _table(
                f"Operators: at most {OPERATOR_TARGET} times the best back end's time",
                ["Operator", "Mode", "Microseconds", "Choice", "Ours / best", "Target", "Left out"],
                map(_operator_cells, self.operators),
            ),
            _table(
                f"Throughput: at least {THROUGHPUT_TARGET} times torch alone",
                ["Model", "Mode", "Batch", "Tokens per second", "Ours / torch", "Target"],
                map(_throughput_cells, self.throughput),
            ),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"


def _operator_verdict(row: Row) -> str:
    if len(row["microseconds"].keys() - {"ours"}) < 2:
        return ALONE
    return MET if row["ratio"] <= OPERATOR_TARGET else MISSED


def _throughput_verdict(row: Row) -> str:
    return MET if row["ratio"] >= THROUGHPUT_TARGET else MISSED


def _job_cells(job: Job) -> list[object]:
    return [job.name, job.status, job.seconds]


def _operator_cells(row: Row) -> list[object]:
    times = ", ".join(f"{name} {time:.1f}" for name, time in row["microseconds"].items())
    left_out = "; ".join(f"{name}: {note}" for name, note in row["left_out"].items())
    verdict = _operator_verdict(row)
    return [row["op"], row["mode"], times, row["choice"], f"{row['ratio']:.3f}", verdict, left_out]


def _throughput_cells(row: Row) -> list[object]:
    rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in row["tokens_per_second"].items())
    verdict = _throughput_verdict(row)
    return [row["model"], row["mode"], row["batch"], rates, f"{row['ratio']:.3f}", verdict]


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    text = (" | ".join(str(cell).replace("|", "\\|") for cell in line) for line in lines)
    return f"## {title}\n\n" + "\n".join(f"| {line} |" for line in text) if lines[2:] else ""
