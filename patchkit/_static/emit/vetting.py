"""Runs the gate on the text that is about to be written, and mends the drafts until it passes."""

from __future__ import annotations

import importlib
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from patchkit._checks.findings import Finding, Kind
from patchkit._static.audit.project import ImportRoot
from patchkit._static.emit.drafts import Draft
from patchkit._static.emit.timeline import Timeline
from patchkit._static.files.lockfile import Lock
from patchkit._static.files.trees import Folder
from patchkit._static.gate.check import check_set
from patchkit._static.gate.results import Result
from patchkit._static.sources import Release

# With these a patch would not land, whatever is waived.
_FATAL = (Kind.MISSING_TARGET, Kind.MISSING_SITE, Kind.MISSING_IMPORT)


def vetted(
    write: Callable[[], tuple[str, dict[str, Draft]]],
    roots: Sequence[ImportRoot],
    releases: list[Release],
    timeline: Timeline,
) -> str:
    """Each round takes something away from a draft that fails, so the rounds come to an end."""
    with _findable(roots):
        while True:
            text, ids = write()
            module: dict[str, Any] = {}
            # Of the plugin's code, the text holds only strings and other literals.
            exec(compile(text, "<declarations>", "exec", dont_inherit=True), module)
            failures = defaultdict(list)
            for result in check_set(module["PATCHES"], releases, Lock(), lambda _: None).results:
                draft = ids[result.patch.id]
                if result.verdict.fails or (draft.edits and _doubts_a_site(result)):
                    failures[draft].append(result)
            if not failures:
                return text
            for draft, results in failures.items():
                _mend(draft, results, timeline)


def _doubts_a_site(result: Result) -> bool:
    return result.applies and any(f.kind is Kind.MISSING_SITE for f in result.observed)


def _mend(draft: Draft, results: list[Result], timeline: Timeline) -> None:
    if draft.edits:
        draft.edits = []
        return
    for result in results:
        findings = [finding for finding in result.findings if finding.kind is not Kind.OBSOLETE]
        fatal = next((finding for finding in findings if not _can_waive(finding)), None)
        if fatal is None:
            draft.waive |= {str(finding.kind): finding.message for finding in findings}
            continue
        draft.versions &= ~timeline.around(result.release)
        draft.notes.append(f"Not for {result.release}: {fatal.message}.")
        if not any(draft.versions & timeline.at(o.release) for o in draft.row.outcomes):
            draft.comment = f"it cannot be declared: {fatal.message}"


def _can_waive(finding: Finding) -> bool:
    return finding.waivable and finding.kind not in _FATAL


@contextmanager
def _findable(roots: Sequence[ImportRoot]) -> Iterator[None]:
    """The gate looks for what a ``Ref`` names along the import path. It imports nothing."""
    before = list(sys.path)
    # First, so that an installed copy of the plugin does not stand in for the audited one.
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
