"""``vllm-fl doctor``: describes the installation. Only its ``child`` process imports torch."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import subprocess
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_fl import _machine, _selection, _vendors, settings
from vllm_fl.cli import children
from vllm_fl.cli.doctor import checks
from vllm_fl.device import Facts, Finding

_PACKAGES = ("vllm-fl", "vllm", "torch", "triton", "flag_gems", "transformers")
# Named one by one, so that no key or token reaches a bug report.
_PREFIXES = ("VLLM_FL_", "PATCHKIT_")
_OTHERS = ("VLLM_PLUGINS", "VLLM_TARGET_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD")
_VARIABLES = (*settings.READ, *settings.UNREAD, *_OTHERS)
_TIMEOUT = 300
_INDENT = 19


def configure(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no options of its own."""


def run(args: argparse.Namespace) -> int:
    """Print the report. Returns 1 if it names a problem."""
    facts = collect()
    findings = checks.find(facts)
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
    """Return the report for one screen. ``--json`` has the rest."""
    statuses = Counter(row["status"] for row in facts.patches)
    hardware = {name: value for name, value in facts.hardware.items() if value}
    yours = {row["name"]: row["yours"] for row in facts.defaults if row["yours"] is not None}
    ours = {name: value for name, value in facts.applied_defaults.items() if name not in yours}
    operators = defaultdict(list)
    for op, backend in facts.operators.items():
        operators[backend].append(op)
    rows = {
        "versions": _pairs({name: found for name, found in facts.versions.items() if found}, " "),
        "device": ", ".join(filter(None, [facts.device or "unknown", _pairs(hardware, " ")])),
        "dtype": " or ".join(facts.dtypes),
        "platform": f"{facts.platform or 'unknown'}: {facts.reason}",
        "other plugins": ", ".join(facts.other_platform_plugins),
        "failure": facts.stage and f"could not {facts.stage}: {facts.error}",
        "device packages": _pairs(facts.devices, " "),
        "variables": _pairs(facts.variables | yours, "="),
        "set by vllm-fl": _pairs(ours, "="),
        "patches": ", ".join(f"{count} {status}" for status, count in statuses.items()),
        **{f"{backend} kernels": ", ".join(ops) for backend, ops in operators.items()},
    }
    lines = [_row(name, value) for name, value in rows.items() if value]
    lines.append("`patchkit list` explains the patches, and `vllm-fl ops` tests the kernels.")
    problems = [f"Problem: {finding.problem}\n Remedy: {finding.remedy}" for finding in findings]
    return "\n\n".join(["\n".join(lines), *(problems or ["No problem found."])])


def _pairs(values: Mapping[str, object], separator: str) -> str:
    return ", ".join(f"{name}{separator}{value}" for name, value in values.items())


def _row(name: str, value: str) -> str:
    return textwrap.fill(
        value,
        min(100, shutil.get_terminal_size((100, 24)).columns),
        initial_indent=name.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def collect() -> Facts:
    """Collect the versions, variables, devices and patches of this installation."""
    forecast = _selection.current()
    plugins = _machine.entry_points("vllm.platform_plugins")
    versions = {name: _machine.installed_version(name) for name in _PACKAGES}
    shown, devices = set(_VARIABLES), {}
    hardware: dict[str, Any] = {}
    for name, vendor in _vendors.working().items():
        versions |= _vendors.ask(vendor, lambda v: dict(v.versions())) or {}
        shown |= _vendors.ask(vendor, lambda v: set(v.variables)) or set()
        hardware |= _vendors.ask(vendor, lambda v: dict(v.facts)) or {}
        devices[name] = "present" if _vendors.ask(vendor, lambda v: v.present()) else "absent"
    known: dict[str, Any] = dict(
        versions={
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            **versions,
        },
        variables={
            name: value
            for name, value in sorted(os.environ.items())
            if name in shown or name.startswith(_PREFIXES)
        },
        defaults=[
            {**default._asdict(), "yours": os.environ.get(default.name)}
            for default in settings.DEFAULTS
        ],
        devices=devices | _vendors.broken(),
        other_platform_plugins=sorted({p.name for p in plugins if p.module != "vllm_fl"}),
        patches=_patches(),
        reason=forecast.reason,
        refused=forecast.refused,
    )
    found = _probe()
    faults = found.pop("faults", {})
    known["devices"] |= faults
    for name in set(found) - set(Facts.__dataclass_fields__):
        hardware[name] = found.pop(name)
    return Facts(**known | found, hardware=hardware)


def _patches() -> list[dict[str, Any]]:
    listed = children.python("patchkit", "list", "--json", timeout=_TIMEOUT)
    rows: list[dict[str, Any]] = [] if listed.returncode else json.loads(listed.stdout)["patches"]
    return [{key: row[key] for key in ("id", "status", "reason")} for row in rows]


def _probe() -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("r") as file:
        found: dict[str, Any] = {}
        try:
            process = children.python(f"{__package__}.child", file.name, timeout=_TIMEOUT)
            if process.returncode:
                last_lines = " ".join(process.stderr.strip().splitlines()[-3:])[-600:]
                found["error"] = f"the process ended with status {process.returncode}: {last_lines}"
        except subprocess.TimeoutExpired:
            found["error"] = f"no answer in {_TIMEOUT} s"
        for line in Path(file.name).read_text().splitlines():
            found |= json.loads(line)
        return found
