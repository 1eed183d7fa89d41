"""``vllm-fl selftest --engine``: serves tiny models, each in a process of its own, and reports."""

from __future__ import annotations

import argparse
import json
import re
import socket
import subprocess
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_fl._errors import SetupError
from vllm_fl.cli import children, doctor

MODELS = ("dense", "moe", "hybrid", "w8a8", "w4a16-moe")
_TIMEOUT = 900
_LOG_LINES = 40
_NO_GRAPHS = re.compile(r"runs eagerly, without graphs: [^;\n]*")
_FOLDERS = re.compile(r"(?<![\w.])/(?:[^\s/\"':,]+/)+")
_ADDRESS = r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b"


def run(args: argparse.Namespace, device: str, dtype: str) -> int:
    """Print a line for each engine, and write the report. Returns 1 if one failed."""
    results: list[dict[str, Any]] = []
    report = {"schema": 1, "device": device, "dtype": dtype, "finished": False, "results": results}
    _write(args.report, report)  # an earlier pass must not outlive this start
    facts = asdict(doctor.collect())
    report |= {name: facts[name] for name in ("versions", "hardware", "variables")}
    with tempfile.TemporaryDirectory(prefix="fl-") as cache:  # so that each kernel is tried anew
        for model in args.model or MODELS:
            for mode in ("eager", "graphs"):
                results.append(row := _serve(model, mode, dtype, Path(cache)))
                _write(args.report, report)
                if not args.json:
                    print(_line(row), flush=True)
    text = _write(args.report, report | {"finished": True})
    counts = Counter(row["status"] for row in results)
    summary = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))
    print(text if args.json else f"\n{device}, {dtype}: {summary}. The report is in {args.report}.")
    return 1 if counts["failed"] else 0


def _serve(model: str, mode: str, dtype: str, cache: Path) -> dict[str, Any]:
    row: dict[str, Any] = dict(model=model, mode=mode, status="failed")
    result = cache / f"{model}-{mode}.json"
    variables = dict(VLLM_CACHE_ROOT=str(cache), HF_HUB_OFFLINE="1", NO_COLOR="1")
    arguments = "vllm_fl.probes.selftest", model, mode, dtype, str(result)
    try:
        process = children.python(*arguments, timeout=_TIMEOUT, **variables)
    except subprocess.TimeoutExpired as expired:
        log = (expired.stderr or b"").decode(errors="replace").splitlines()[-_LOG_LINES:]
        return row | dict(note=f"no answer in {_TIMEOUT} s", log=log)
    if not result.exists():
        log = process.stderr.strip().splitlines()[-_LOG_LINES:]
        cause = next((line for line in reversed(log) if re.search(r"Error\b", line)), "")
        return row | dict(note=f"ended with status {process.returncode}. {cause}".strip(), log=log)
    row |= json.loads(result.read_text())
    problems, has_graphs = row.pop("problems"), row.pop("has_graphs")
    if problems:
        return row | dict(note="; ".join(problems))
    if mode == "graphs" and not has_graphs:
        reason = _NO_GRAPHS.search(process.stdout + process.stderr)
        return row | dict(status="skipped", note=reason[0] if reason else "ran without graphs")
    return row | dict(status="passed", note="")


def _line(row: dict[str, Any]) -> str:
    figures = "error {error} of {tolerance} allowed, {decode_ms} ms a decode step"
    parts = [figures.format(**row) if "error" in row else "", row["note"]]
    return f"{row['status']:<8}{row['model']:<10}{row['mode']:<7}{'; '.join(filter(None, parts))}"


def _write(path: Path, report: dict[str, Any]) -> str:
    text = json.dumps(_public(report), indent=2)
    try:
        path.write_text(text + "\n")
    except OSError as error:
        raise SetupError(f"cannot write the report to {path}: {error.strerror}") from None
    return text


def _public(value: Any, key: str = "") -> Any:
    """Take folders, addresses and the host's name out of a report's free text."""
    if isinstance(value, dict):
        return {
            name: _public(each, key if key == "variables" else name) for name, each in value.items()
        }
    if isinstance(value, list):
        return [_public(each, key) for each in value]
    if not isinstance(value, str):
        return value
    if key in ("note", "log", "variables"):  # elsewhere a version may look like an address
        host = rf"\b{re.escape(socket.gethostname())}\b|{_ADDRESS}"
        value = re.sub(host, "HOST", value)
    return _FOLDERS.sub(".../", re.sub(r"/(home|Users)/[^\s/\"':,]+", "/home/USER", value))
