"""Generates docs/patches.md from the installed declarations.

python scripts/catalogue.py            # rewrite the page
python scripts/catalogue.py --check    # fail if it is out of date
"""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from patchkit._cli.options import load_sets
from patchkit._declare import Patch, PatchSet
from patchkit._errors import UsageError

PAGE = Path(__file__).resolve().parents[1] / "docs" / "patches.md"

INTRODUCTION = """\
# Patch catalogue

Generated from the declarations by `python scripts/catalogue.py`; edit those, not this page.
`patchkit list` says which of the patches apply on your machine."""


def catalogue(sets: Iterable[PatchSet]) -> str:
    lines = [INTRODUCTION]
    for patch_set in sets:
        lines += _overview(patch_set)
        for patch in patch_set:
            lines += _entry(patch, patch_set.host)
    return "\n".join(lines) + "\n"


def _overview(patch_set: PatchSet) -> Iterator[str]:
    yield f"\n## Set `{patch_set.name}`\n"
    yield f"| Patch | Change | `{patch_set.host}` | Phase |"
    yield "|---|---|---|---|"
    for patch in patch_set:
        link = f"[`{patch.id}`](#{patch.id.lower().replace('.', '')})"
        yield f"| {link} | {type(patch.change).__name__} | {_versions(patch)} | {patch.phase} |"


def _entry(patch: Patch, host: str) -> Iterator[str]:
    yield f"\n### `{patch.id}`\n"
    yield f"{_one_line(patch.why)}\n"
    guard = getattr(patch.guard, "__name__", type(patch.guard).__name__) if patch.guard else None
    facts = {
        "Target": _code(patch.targets, " or "),
        "Change": f"`{patch.change.describe()}`",
        "During": _code(patch._during, " or "),
        "Waives": " ".join(f"`{kind}`: {reason}" for kind, reason in patch.waive.items()),
        "Uses": ", ".join(_code(places, " or ") for places in patch.used_targets),
        "Guard": guard and f"`{guard}`",
        "Requires": _code(patch.requires),
        "After": _code(patch.after),
        "Group": patch.group and f"`{patch.group}`",
        "Needed for": _code(patch.needed_for),
        "Probe": patch.probe and f"`{getattr(patch.probe, '__name__', patch.probe)}`",
        "Required": patch.required and f"{host} does not start if this patch fails",
        "Aliases": not patch.aliases and "copies made by `from ... import` are left alone",
        "Remove when": _one_line(patch.remove_when or ""),
        "Upstream": patch.upstream,
    }
    yield from (f"- {name}: {fact}" for name, fact in facts.items() if fact)


def _versions(patch: Patch) -> str:
    return f"`{patch.versions}`" if patch.versions else "any"


def _code(items: Iterable[object], separator: str = ", ") -> str:
    return separator.join(f"`{item}`" for item in items)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def main() -> int:
    parser = argparse.ArgumentParser(description="Generate the patch catalogue.")
    parser.add_argument("--check", action="store_true", help="only verify that the page is current")
    parser.add_argument("--set", action="append", default=[], dest="sets", metavar="MODULE:NAME")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/patches.md")
    parser.set_defaults(complain=parser.error)
    args = parser.parse_args()
    try:
        wanted = catalogue(load_sets(args))
    except UsageError as error:
        parser.error(str(error))
    if not args.check:
        args.page.parent.mkdir(exist_ok=True)
        args.page.write_text(wanted, "utf-8")
        return 0
    found = args.page.read_text("utf-8") if args.page.exists() else ""
    if found == wanted:
        return 0
    sys.stdout.writelines(difflib.unified_diff(found.splitlines(True), wanted.splitlines(True)))
    print(f"{args.page} is out of date; run python scripts/catalogue.py", file=sys.stderr)
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
