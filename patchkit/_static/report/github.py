"""Workflow commands that GitHub Actions shows beside the lines that they concern."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from patchkit._declare import PatchSet
from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix
from patchkit._static.report.cells import details

_LEVELS = {"broken": "error", "drifted": "warning"}

Place = tuple[str, int]


def render(matrix: Matrix) -> str:
    places = _declarations(matrix.patch_set)
    lines = []
    for detail in details(matrix):
        heading = f"{', '.join(detail.ids)}: {detail.status} on {', '.join(detail.versions)}"
        message = f"{detail.message}\n{detail.diff}".rstrip()
        lines.append(annotation(detail.status, heading, message, places.get(detail.ids[0])))
    lines += [
        annotation("advice", f"The range of {item.id}", item.message, places.get(item.id))
        for item in advise(matrix)
    ]
    return "\n".join(lines)


def annotation(status: str, heading: str, message: str, place: Place | None) -> str:
    fields = {"file": os.path.relpath(place[0]), "line": str(place[1])} if place else {}
    properties = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in {**fields, "title": heading}.items()
    )
    return f"::{_LEVELS.get(status, 'notice')} {properties}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _declarations(patch_set: PatchSet) -> dict[str, Place]:
    """Where each id is written, in the loaded package that holds the set."""
    namespaces = {name: getattr(m, "__dict__", {}) for name, m in list(sys.modules.items())}
    packages = {
        name.partition(".")[0]
        for name, namespace in namespaces.items()
        if any(value is patch_set for value in list(namespace.values()))
    }
    places: dict[str, Place] = {}
    for name, namespace in namespaces.items():
        file = Path(namespace.get("__file__") or "")
        if name.partition(".")[0] in packages and file.suffix == ".py" and file.is_file():
            text = file.read_text("utf-8", "replace")
            for match in re.finditer(r"""\bid\s*=\s*["']([\w.-]+)["']""", text):
                places.setdefault(match[1], (str(file), text.count("\n", 0, match.start()) + 1))
    return places
