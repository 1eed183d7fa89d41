"""The calls that the host makes to a method of some name, found without parsing its files."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from patchkit._static.inference.members import Members
from patchkit._static.uses.scene import Scene

_DEFINITION = re.compile(r"^(?:class (\w+)|    (?:async )?def (\w+)|(?:async )?def )", re.M)
_OWN = re.compile(r"\b(?:self|cls|super\(\))\Z")
_LONGEST = 4000


def calls_to(scene: Scene, name: str, lineage: Sequence[Members]) -> list[ast.Call] | None:
    """Those that may reach the first class's method. ``None`` where some cannot be seen."""
    if name.startswith(("__", "forward")):
        return None
    calls = []
    lineages = [lineage, *map(scene.inference.lineage, scene.heirs(lineage[0].cls))]
    for path, text in scene.texts_with(name):
        if f'"{name}"' in text or f"'{name}'" in text:
            return None
        for match in re.finditer(rf"\.{name}\b(\()?", text):
            own = _OWN.search(text, max(match.start() - 8, 0), match.start())
            if (own and own[0] == "super()") or _is_prose(text, match.start()):
                continue
            if own and not any(_runs_on(each, path, text[: match.start()]) for each in lineages):
                continue
            call = next(_parsed(text, match.end()), None) if match[1] else None
            if call is None or any(isinstance(a, ast.Starred) for a in call.args):
                return None
            if any(keyword.arg is None for keyword in call.keywords):
                return None
            calls.append(call)
    return calls


def _is_prose(text: str, position: int) -> bool:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return "#" in line or "`" in line or text.count('"""', 0, position) % 2 == 1


def _runs_on(lineage: Sequence[Members], path: str, before: str) -> bool:
    """Whether the method in which the text ends can run with the first class as ``self``."""
    cls = method = None
    for match in _DEFINITION.finditer(before):
        cls, method = (cls, match[2]) if match[2] else (match[1], None)
    for members in lineage:
        if (members.cls.module.path, members.node.name) == (path, cls):
            return True
        own = members.method(method or "")
        if own and not any(getattr(node, "attr", "") == method for node in ast.walk(own)):
            return False  # it is overridden, and not called through super()
    return False


def _parsed(text: str, start: int) -> Iterator[ast.Call]:
    for end in re.finditer(r"\)", text[start : start + _LONGEST]):
        with suppress(SyntaxError, ValueError):
            call = ast.parse(f"f({text[start : start + end.end()]}", mode="eval").body
            if isinstance(call, ast.Call):
                yield call
