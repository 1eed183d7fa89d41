"""Writes the module that defines ``PATCHES``, and has ``check`` confirm it."""

from __future__ import annotations

import importlib
import re
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import NamedRow
from patchkit._static.emit.drafts import Draft, Drafter
from patchkit._static.files.lockfile import Lock
from patchkit._static.files.trees import Folder
from patchkit._static.gate.check import check_set
from patchkit._static.gate.results import GateVerdict
from patchkit._static.parsing.syntax import Function
from patchkit._static.sources import Release
from patchkit._static.symbols.releases import read

_MODULE = '''"""Starter declarations, written by `patchkit audit`.

For each patch that is on, say why it is needed and delete the hand-made one: importing the module
that a Ref names would apply that too. Keep the hand-made one of a patch that is switched off or is
only a comment, until you have written its guard or its declaration.
"""

from patchkit import {imports}
{off}
PATCHES = PatchSet(
    name={name!r},
    host={host!r},
    patches=[
{patches}
    ],
)
'''
_OFF = "\n\ndef off(reason):\n    return lambda context: Skip(reason)\n\n"
_LONGEST_QUOTE = 12


def declarations(
    roots: Sequence[ImportRoot],
    rows: Sequence[NamedRow],
    releases: list[Release],
    name: str,
    entry_points: Sequence[str],
) -> tuple[str, str]:
    """The module's text, and a line that sums it up."""
    patches = [row for row in rows if row.kind == "patch"]
    with ExitStack() as stack:
        hosts = [stack.enter_context(read(release)) for release in releases]
        drafters = [Drafter(root, patches, hosts, entry_points) for root in roots]
        drafts = _with_ids([draft for drafter in drafters for draft in drafter.drafts()])
    module: dict[str, Any] = {}
    # This is safe to run: it holds only comments, strings and other literals from the plugin.
    exec(
        compile(_text(drafts, name, releases[0].host), "<declarations>", "exec", dont_inherit=True),
        module,
    )
    with _findable(roots):
        results = check_set(module["PATCHES"], releases, Lock(), lambda _: None).results
    for result in results:
        draft = drafts[result.patch.id]
        if result.verdict.fails:
            draft.change, draft.off = (
                None,
                f"it cannot be declared as it is: {result.findings[0].message}",
            )
        elif (result.verdict is GateVerdict.UNKNOWN or result.is_obsolete) and not draft.off:
            draft.off = result.standing[0].message
    count = Counter(
        "comment" if not d.change else "off" if d.off else "on" for d in drafts.values()
    )
    summary = f"{count['on']} on, {count['off']} switched off, {count['comment']} left as comments"
    return _text(drafts, name, releases[0].host), summary


def _with_ids(drafts: Sequence[Draft]) -> dict[str, Draft]:
    ids, taken = {}, Counter(["all"])
    for draft in drafts:
        target = draft.row.target
        parts = [target.module.rpartition(".")[2], *target.path, *[target.name] * target.is_entry]
        stem = _slug(".".join(part.strip("_") for part in parts))
        taken[stem] += 1
        ids[stem if taken[stem] == 1 else f"{stem}_{taken[stem]}"] = draft
    return ids


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.") or "patch"


def _text(drafts: dict[str, Draft], name: str, host: str) -> str:
    declared = [draft for draft in drafts.values() if draft.change]
    imports = {"PatchSet", *["Patch"] * bool(declared), *["Skip"] * any(d.off for d in declared)}
    imports |= {
        word
        for draft in declared
        for word in re.findall(r"(?:^|\()(\w+)(?=\()", str(draft.change))[:2]
    } & {"Add", "AliasModule", "Ref", "Replace"}
    lines = (
        f"        {line}".rstrip() for id, draft in drafts.items() for line in _entry(id, draft)
    )
    return _MODULE.format(
        imports=", ".join(sorted(imports)),
        off=_OFF if "Skip" in imports else "",
        name=_slug(name),
        host=host,
        patches="\n".join(lines),
    )


def _entry(id: str, draft: Draft) -> Iterator[str]:
    target, place = draft.row.target, f"{draft.row.file}:{draft.row.site.line}"
    if not draft.change:
        yield from _comment(f"{place} sets {target}; {draft.off}.")
    if draft.off:
        yield from (f"# > {line}" for line in _source(draft.row))
    if draft.edits:
        yield from _comment(
            "It is a near copy. These edits may do instead; bind in `names` what they read:"
        )
        yield from (f"#   Edit({old!r}, {new!r})" for old, new in draft.edits)
    if draft.change:
        fields = [f"id={id!r}", f"target={str(target)!r}", f"change={draft.change}"]
        fields += [f"guard=off({f'TODO: {draft.off}'!r})"] if draft.off else []
        # An assignment leaves alone the copies that other modules have imported.
        fields += ["aliases=False"] if len(target.path) == 1 and not target.is_entry else []
        fields.append(f"why={f'TODO: explain. Made by hand at {place}.'!r}")
        yield from ["Patch(", *(f"    {field}," for field in fields), "),"]


def _source(row: NamedRow) -> list[str]:
    node = row.site.node
    last = (
        row.site.line if isinstance(node, Function) else getattr(node, "end_lineno", row.site.line)
    )
    lines = textwrap.dedent("\n".join(row.site.module.lines[row.site.line - 1 : last])).splitlines()
    return lines[:_LONGEST_QUOTE] + ["..."] * (len(lines) > _LONGEST_QUOTE)


def _comment(text: str) -> list[str]:
    return [
        f"# {line}"
        for line in textwrap.wrap(text, 88, break_long_words=False, break_on_hyphens=False)
    ]


@contextmanager
def _findable(roots: Sequence[ImportRoot]) -> Iterator[None]:
    """Put the plugin on ``sys.path``, where the gate looks up a ``Ref`` without importing it."""
    before = list(sys.path)
    # It goes first, so that an installed copy of the plugin does not hide the audited one.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for root in roots:
                tree = root.plugin.facts.tree
                sys.path.insert(0, str(tree.root) if isinstance(tree, Folder) else scratch)
                for scan in () if isinstance(tree, Folder) else root.scans:
                    file = Path(scratch, scan.module.path).resolve()
                    if file.is_relative_to(Path(scratch).resolve()):
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_bytes(tree.read(scan.module.path) or b"")
            importlib.invalidate_caches()
            yield
        finally:
            sys.path[:] = before
