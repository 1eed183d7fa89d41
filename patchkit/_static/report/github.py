"""Workflow commands that GitHub Actions shows beside the lines that they concern."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from patchkit._declare import Patch, PatchSet
from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix
from patchkit._static.report.cells import details

_LEVELS = {"broken": "error", "drifted": "warning"}

Place = tuple[str, int]


def render(matrix: Matrix) -> str:
    """The findings and the advice as annotations."""
    places = declaration_places(matrix.patch_set)
    lines = []
    for detail in details(matrix):
        others = f" and {len(detail.ids) - 1} more" if detail.ids[1:] else ""
        heading = f"{detail.ids[0]}{others}: {detail.status} on {matrix.spell(detail.versions)}"
        message = f"{detail.message}\n{detail.diff}".rstrip()
        lines.append(annotation(detail.status, heading, message, places.get(detail.ids[0])))
    lines += [
        annotation("advice", f"The range of {item.id}", item.message, places.get(item.id))
        for item in advise(matrix)
    ]
    return "\n".join(lines)


def annotation(status: str, heading: str, message: str, place: Place | None) -> str:
    """One workflow command."""
    fields = {"file": os.path.relpath(place[0]), "line": str(place[1])} if place else {}
    properties = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in {**fields, "title": heading}.items()
    )
    return f"::{_LEVELS.get(status, 'notice')} {properties}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def declaration_places(patch_set: PatchSet) -> dict[str, Place]:
    """Where each patch is written, in the loaded package that holds the set."""
    namespaces = {name: getattr(m, "__dict__", {}) for name, m in list(sys.modules.items())}
    packages = {
        name.partition(".")[0]
        for name, namespace in namespaces.items()
        if any(value is patch_set for value in list(namespace.values()))
    }
    places: dict[str, Place] = {}
    for name, namespace in namespaces.items():
        if name.partition(".")[0] not in packages:
            continue
        file = Path(namespace.get("__file__") or "")
        text = file.read_text("utf-8", "replace") if file.suffix == ".py" else ""
        for id in _ids_held(namespace.values()) if text else ():
            # An id may be put together from a prefix and its last part.
            spellings = (re.escape(id), re.escape(id.rpartition(".")[2]))
            match = next(filter(None, (re.search(f"[\"']{s}[\"']", text) for s in spellings)), None)
            if match or id not in places:
                places[id] = str(file), text.count("\n", 0, match.start() if match else 0) + 1
    return places


def _ids_held(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        items = value if isinstance(value, list | tuple | PatchSet) else [value]
        yield from (item.id for item in items if isinstance(item, Patch))
