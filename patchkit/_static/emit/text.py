"""The module that holds the declarations."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator, Sequence

from patchkit._declare import Target
from patchkit._static.emit.drafts import Draft, DraftEdit
from patchkit._static.emit.timeline import Timeline

_HEADER = '''"""Starter declarations, written by `patchkit audit`.

For each patch that is on: say why it is needed, then delete the hand-made one, because importing
the module that a Ref names would apply that too. Keep the hand-made one of a patch that is switched
off or is only a comment, until you have written its guard or its declaration.
{}"""
'''
_WORKERS = '\nCall `engine.apply("worker")` where a worker makes its patches by hand today.\n'
_OFF = """
def off(reason):
    return lambda context: Skip(reason)

"""
_UNLESS_RIVAL = '''
def unless_rival(context):
    """TODO: a patch that is switched off has the same target. Only one of them can be on."""
    return True

'''
_WIDTH = 90


def module_text(
    drafts: Sequence[Draft], timeline: Timeline, name: str, host: str
) -> tuple[str, dict[str, Draft]]:
    """The text, and the draft behind each id in it."""
    lines: list[str] = []
    ids: dict[str, Draft] = {}
    imports = {"PatchSet"}
    for draft in drafts:
        if draft.comment:
            lines += _comment(f"{draft.place} sets {draft.row.target}; {draft.comment}.")
            continue
        lines += [line for note in draft.notes for line in _comment(note)]
        changes = [*map(_edit, draft.edits)] or [[f"change={_change(draft)},"]]
        imports |= {"Patch", "Edit" if draft.edits else draft.kind}
        imports |= {"Skip"} if draft.off else set()
        is_named = draft.value.symbol and draft.kind != "AliasModule" and not draft.edits
        imports |= {"Ref"} if is_named or any(edit.names for edit in draft.edits) else set()
        for versions in timeline.ranges(draft.versions):
            group = _fresh_id(draft.row.target, ids) if len(changes) > 1 else ""
            for change in changes:
                ids[id := _fresh_id(draft.row.target, ids)] = draft
                fields = _fields(draft, id, change, versions, group)
                lines += ["Patch(", *(f"    {field}" for field in fields), "),"]
    declared = ids.values()
    helpers = _OFF * ("Skip" in imports)
    helpers += _UNLESS_RIVAL * any(draft.has_rival and not draft.off for draft in declared)
    parts = [
        _HEADER.format(_WORKERS * any(draft.in_worker for draft in declared)),
        f"from patchkit import {', '.join(sorted(imports))}\n",
        f"{helpers}PATCHES = PatchSet(".replace("\n\nPATCHES", "\n\n\nPATCHES"),
        f"    name={_quoted(_slug(name))},",
        f"    host={_quoted(host)},",
        "    patches=[",
        *(f"        {line}" for line in lines),
        "    ],",
        ")\n",
    ]
    return "\n".join(parts), ids


def _fields(draft: Draft, id: str, change: list[str], versions: str, group: str) -> Iterator[str]:
    target = draft.row.target
    yield f"id={_quoted(id)},"
    yield f"target={_quoted(str(target))},"
    yield from change
    if versions:
        yield f"versions={_quoted(versions)},"
    if draft.in_worker:
        yield 'phase="worker",'
    if group:
        yield f"group={_quoted(group)},"
    if draft.off:
        yield from _call("guard=off(", f"TODO: {draft.off}", "),")
    elif draft.has_rival:
        yield "guard=unless_rival,"
    # An assignment leaves alone the copies that other modules have imported.
    if draft.kind == "Replace" and not draft.edits and len(target.path) == 1 > target.is_entry:
        yield "aliases=False,"
    if draft.waive:
        yield "waive={"
        for kind, reason in draft.waive.items():
            yield from (f"    {line}" for line in _call(f'"{kind}": (', f"TODO: {reason}", "),"))
        yield "},"
    yield f"why={_quoted(f'TODO: explain. Made by hand at {draft.place}.')},"


def _change(draft: Draft) -> str:
    symbol = draft.value.symbol
    if symbol and draft.kind == "AliasModule":
        return f"AliasModule({_quoted('.'.join([symbol.module, *symbol.path]))})"
    return f"{draft.kind}({f'Ref({_quoted(str(symbol))})' if symbol else draft.value.literal})"


def _edit(edit: DraftEdit) -> list[str]:
    lines = []
    for code in (edit.old, edit.new):
        lines += [_quoted(line) for line in re.findall(r".*\n|.+", code)] or ['""']
        lines[-1] += ","
    if edit.names:
        refs = [f"    {_quoted(name)}: Ref({_quoted(path)})," for name, path in edit.names]
        lines += ["names={", *refs, "},"]
    return ["change=Edit(", *(f"    {line}" for line in lines), "),"]


def _call(opening: str, text: str, closing: str) -> list[str]:
    return [opening, *(f"    {_quoted(line)}" for line in _wrapped(text, keep=True)), closing]


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in _wrapped(text, keep=False)]


def _wrapped(text: str, keep: bool) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH - 12 * keep,
        drop_whitespace=not keep,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _fresh_id(target: Target, taken: dict[str, Draft]) -> str:
    parts = [target.module.rpartition(".")[2], *target.path, *[target.name] * target.is_entry]
    id = stem = _slug(".".join(part.strip("_") for part in parts))
    count = 1
    while id in taken or id == "all":
        count += 1
        id = f"{stem}-{count}"
    return id


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.") or "patch"


def _quoted(text: str) -> str:
    is_plain = '"' not in text and text.replace("\n", "").isprintable()
    return json.dumps(text, ensure_ascii=False) if is_plain else repr(text)
