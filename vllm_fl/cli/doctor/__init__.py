"""``vllm-fl doctor``. Only ``probe``, in a process of its own, imports torch."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from vllm_fl.cli.doctor import traps
from vllm_fl.cli.doctor.facts import collect
from vllm_fl.device import Facts, Finding


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> int:
    facts = collect()
    findings = traps.find(facts)
    if args.json:
        report: dict[str, Any] = {
            "schema": 1,
            **asdict(facts),
            "findings": [f._asdict() for f in findings],
        }
        report |= report.pop("hardware")
        print(json.dumps(report, indent=2))
    else:
        print(_text(facts, findings))
    return 1 if findings else 0


def _text(facts: Facts, findings: list[Finding]) -> str:
    sections: dict[str, Mapping[str, object]] = {
        "Versions": {name: found or "not found" for name, found in facts.versions.items()},
        "Device and platform": {
            "device": facts.device or "unknown",
            **{name: value for name, value in facts.hardware.items() if value is not False},
            "platform": facts.platform or "unknown",
            "because": facts.reason,
            "other plugins": ", ".join(facts.other_platform_plugins) or None,
            "failure": facts.stage and f"could not {facts.stage}: {facts.error}",
        },
        "Device packages": facts.devices,
        "Variables": facts.variables,
        "Variables that vllm-fl sets": {row["name"]: _default(**row) for row in facts.defaults},
        "Patches (`patchkit list` says why)": _grouped(
            (row["status"], row["id"]) for row in facts.patches
        ),
        "Operators, before any trial (`vllm-fl ops` tries them)": _grouped(
            (backend, op) for op, backend in facts.operators.items()
        ),
    }
    parts = [_section(title, rows) for title, rows in sections.items()]
    parts += [f"Problem: {finding.problem}\n Remedy: {finding.remedy}" for finding in findings]
    return "\n\n".join(parts if findings else [*parts, "No problem found."])


def _default(name: str, value: str, why: str, yours: str | None) -> str:
    return f"{value}, {why}" + (f"; you have set it to {yours!r}" if yours is not None else "")


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups = defaultdict(list)
    for group, name in pairs:
        groups[group].append(name)
    return {
        group: str(len(names)) if group == "skipped" else ", ".join(names)
        for group, names in groups.items()
    }


def _section(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0) + 4
    lines = [
        textwrap.fill(
            str(value) or '""',
            100,
            initial_indent=f"  {name}".ljust(width),
            subsequent_indent=" " * width,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, value in rows.items()
        if value is not None
    ]
    return "\n".join([title, *(lines or ["  none"])])
