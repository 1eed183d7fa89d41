"""Writes starter declarations for the hand-made patches that an audit found."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence

from patchkit._declare import Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.audit.rows import Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.parsing.syntax import dotted
from patchkit._static.plugin.names import spelling
from patchkit._static.plugin.sites import Site

_HEADER = '''"""Starter declarations, written by `patchkit audit`.

For each patch: say why it is needed, then delete the hand-made one, because importing the module
that a Ref names would apply that too.
"""
'''
_WORKS = (GateVerdict.OK, GateVerdict.UNKNOWN)


def declarations(rows: Sequence[Row], name: str, host: str) -> str:
    """A module that defines ``PATCHES``. A patch that no ``Ref`` can name is left as a comment."""
    lines, ids, imports = [], set[str](), {"PatchSet"}
    for row in rows:
        if row.site.kind != "patch":
            continue
        change = _change(row)
        if change is None:
            lines.append(f"# {row.file}:{row.site.line} sets {row.target}; give its value a name.")
            continue
        imports |= {"Patch", *re.findall(r"^\w+|\bRef(?=\()", change)}
        lines += _declaration(row, _fresh_id(row.target, ids), change)
    return "\n".join(
        [
            _HEADER,
            f"from patchkit import {', '.join(sorted(imports))}\n",
            "PATCHES = PatchSet(",
            f"    name={_quoted(_slug(name))},",
            f"    host={_quoted(host)},",
            "    patches=[",
            *(f"        {line}" for line in lines),
            "    ],",
            ")\n",
        ]
    )


def _declaration(row: Row, id: str, change: str) -> Iterator[str]:
    yield "Patch("
    yield f"    id={_quoted(id)},"
    yield f"    target={_quoted(str(row.target))},"
    yield f"    change={change},"
    if versions := _range(row):
        yield f"    versions={_quoted(versions)},"
    yield f"    why={_quoted(f'TODO: explain. Made by hand at {row.file}:{row.site.line}.')},"
    yield "),"


def _change(row: Row) -> str | None:
    site = row.site
    if site.how == "module":
        real = site.source and spelling(site.source)
        is_new = not all(outcome.present for outcome in row.outcomes)
        return (
            f"AliasModule({_quoted(real)})" if real and real != str(row.target) and is_new else None
        )
    value = _value(site)
    is_new = all(outcome.present is False for outcome in row.outcomes)
    adds = is_new and not any(outcome.verdict is GateVerdict.BROKEN for outcome in row.outcomes)
    return f"{'Add' if adds else 'Replace'}({value})" if value else None


def _value(site: Site) -> str | None:
    if site.source and site.source.path:
        return f"Ref({_quoted(str(site.source))})"
    if site.value is None:
        return None
    # The engine gives a plain function the form of what it replaces.
    value = site.value
    if isinstance(value, ast.Call) and dotted(value.func) in (["classmethod"], ["staticmethod"]):
        value = value.args[0] if value.args else value
    parts, module = dotted(value), site.module
    binding = module.scope.names.get(parts[0]) if parts else None
    if binding and site.function in (None, *binding.origins) and is_dotted_name(module.name):
        return f"Ref({_quoted(module.name + ':' + '.'.join(parts))})"
    try:
        ast.literal_eval(value)
    except (TypeError, ValueError):
        return None
    return ast.unparse(value)


def _range(row: Row) -> str:
    """The bounds of the audited releases in which the patch works, where some lie outside."""
    known = [outcome for outcome in row.outcomes if outcome.release.number]
    working = [index for index, outcome in enumerate(known) if outcome.verdict in _WORKS]
    if not working:
        return ""
    limits = [f">={known[working[0]].release.number}"] if working[0] else []
    limits += [f"<{outcome.release.number}" for outcome in known[working[-1] + 1 :][:1]]
    return ",".join(limits)


def _fresh_id(target: Target, taken: set[str]) -> str:
    parts = [target.module.rpartition(".")[2], *target.path, *[target.name] * target.is_entry]
    id = stem = _slug(".".join(part.strip("_") for part in parts))
    count = 1
    while id in taken or id == "all":
        count += 1
        id = f"{stem}-{count}"
    taken.add(id)
    return id


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.") or "patch"


def _quoted(text: str) -> str:
    return repr(text) if '"' in text else json.dumps(text, ensure_ascii=False)
