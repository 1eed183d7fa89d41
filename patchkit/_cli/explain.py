"""``patchkit explain``: everything about one patch."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from patchkit import _status_files
from patchkit._cli.options import EXIT_OK, load_sets
from patchkit._cli.output import print_json, say
from patchkit._cli.planning import Planned, add_host_version_option, plan_sets, selected
from patchkit._cli.status import Process, live_processes
from patchkit._declare.values import spell


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("ids", nargs="+", metavar="ID", help="ids or globs, as `list` shows them")
    add_host_version_option(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    rows = selected(plan_sets(load_sets(args), args.host_version), args.ids)
    processes = _live_processes()
    matches = [_details(row) | {"live": list(_live(row, processes))} for row in rows]
    if args.json:
        print_json(patches=matches)
    else:
        print("\n\n".join(map(_render, matches)))
    return EXIT_OK


def _live_processes() -> list[Process]:
    try:
        return live_processes(_status_files.read_all(lambda problem: say(f"warning: {problem}")))
    except OSError as error:
        say(f"warning: cannot read the reports of live processes: {error}")
        return []


def _live(row: Planned, processes: list[Process]) -> Iterator[dict[str, object]]:
    for process in processes:
        for key, (status, reason, _, warnings) in process.patches:
            if key == (row.patch_set.name, row.patch.id):
                state = {"status": status, "reason": reason, "warnings": warnings}
                yield {"pid": process.pid, "role": process.role, **state}


def _details(row: Planned) -> dict[str, Any]:
    patch, others = row.patch, [p for p in row.patch_set if p is not row.patch]
    return {
        **row.as_json(),
        "host": str(row.host),
        "why": patch.why,
        "change": patch.change.describe(),
        "during": " or ".join(map(str, patch._during)) or None,
        "waive": patch.waive,
        "guard": patch.guard and spell(patch.guard),
        "after": patch.after,
        "requires": patch.requires,
        "required_by": [p.id for p in others if patch.id in p.requires],
        "group": patch.group,
        "lands_with": [p.id for p in others if patch.group and p.group == patch.group],
        "uses": [" or ".join(map(str, places)) for places in patch.used_targets],
        "aliases": patch.aliases,
        "required": patch.required,
        "needed_for": patch.needed_for,
        "probe": patch.probe and spell(patch.probe),
        "remove_when": patch.remove_when,
        "upstream": patch.upstream,
        "limits": _limits(row),
        "switch_off": f"PATCHKIT_DISABLE={patch.id}",
    }


def _limits(row: Planned) -> list[str]:
    patch, limits = row.patch, []
    change = patch.change
    if change.takes_original_name or change.edits_body or len(patch.targets[0].path) > 1:
        limits.append(
            "pickle sends the target by name, so unless multiprocessing sends it, it arrives "
            f"patched only in a process that has applied the {patch.phase} phase itself"
        )
    if change.edits_body:
        limits.append("it needs the host's source, and a call that is under way goes on as it was")
    if patch.during:
        limits.append("it looks at its callers, which a tracing compiler cannot follow")
    if not (patch.aliases or change.edits_body):
        limits.append("copies of the target that other modules have imported stay as they are")
    return limits


def _render(details: dict[str, Any]) -> str:
    shown = {**details, "versions": details["versions"] or "any"}
    shown["waive"] = [f"{kind}: {reason}" for kind, reason in details["waive"].items()]
    shown["grouped_with"] = shown.pop("lands_with")
    shown["live"] = [
        "; ".join(
            [
                "{status} in {role} ({pid})".format(**each),
                *filter(None, [each["reason"], *each["warnings"]]),
            ]
        )
        for each in shown.pop("live")
    ]
    lines = [shown.pop("id")]
    for name, value in shown.items():
        if isinstance(value, bool):
            value = "yes" if value else "no"
        items = value if isinstance(value, list | tuple) else [value] if value else []
        for index, item in enumerate(items):
            lines.append(f"  {'' if index else name.replace('_', ' '):<13}{item}")
    return "\n".join(lines)
