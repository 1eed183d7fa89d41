"""Tells a name that a plugin adds on purpose from one that has gone from under its patch.

Both are an assignment to a name that the release lacks, and Python accepts both in silence.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from patchkit._declare import Target
from patchkit._static.audit.rows import Judgement, NamedRow
from patchkit._static.gate.results import GateVerdict
from patchkit._static.plugin.names import spelling
from patchkit._static.plugin.sites import Site


def blind_writes(sites: Collection[Site]) -> Iterator[Site]:
    """The patches whose code has not read the name first, which would show that it expects one."""
    first_reads: dict[object, int] = {}
    for site in sites:
        if site.kind == "import":
            first_reads.setdefault((site.unit, spelling(site.target)), site.line)
    for site in sites:
        read_at = first_reads.get((site.unit, spelling(site.target)), site.line + 1)
        if site.how == "module" or (site.kind == "patch" and read_at > site.line):
            yield site


def spare_additions(rows: Collection[NamedRow], own_attributes: Collection[str]) -> None:
    """Turn ``broken`` into ``unknown`` where no older release had the name and it may be meant."""
    read = {*own_attributes, *(row.target.name for row in rows if row.site.kind == "import")}
    adding = [row for row in rows if any(_is_new(row, outcome) for outcome in row.outcomes)]
    evident = [row for row in adding if _is_evidently_meant(row, read)]
    extended_classes = {_class_of(row) for row in evident if len(row.target.path) > 1}
    for row in adding:
        if row in evident or _class_of(row) in extended_classes:
            row.outcomes = [_spared(row, o) if _is_new(row, o) else o for o in row.outcomes]


def _is_new(row: NamedRow, outcome: Judgement) -> bool:
    older = row.outcomes[: row.outcomes.index(outcome)]
    return outcome.adds and row.site.kind == "patch" and not any(o.present for o in older)


def _is_evidently_meant(row: NamedRow, read: Collection[str]) -> bool:
    """A new mapping entry, a name that the plugin reads back, or a place to keep an original."""
    source, host = row.site.source, row.target.module.partition(".")[0]
    keeps_original = source is not None and source.module.partition(".")[0] == host
    return (
        row.site.how == "entry" or row.target.name in read or keeps_original or row.site.is_overlaid
    )


def _class_of(row: NamedRow) -> tuple[str, Target]:
    return row.file, Target(row.target.module, row.target.owner_path)


def _spared(row: NamedRow, outcome: Judgement) -> Judgement:
    wording = "{host} has no {subject}, so this adds it, which may be meant"
    finding = outcome.findings[0]._replace(wording=wording, hint="", remark="", certain=False)
    return outcome._replace(verdict=GateVerdict.UNKNOWN, findings=(finding,))
