"""Records the bodies that a set's patches replace or use."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Literal, NamedTuple

from patchkit._checks.findings import with_hint
from patchkit._declare import Patch, PatchSet, Target, in_range
from patchkit._errors import UsageError
from patchkit._static.files.lockfile import Lock, Records, read_lock, reviewed_symbols
from patchkit._static.files.storage import keep_body, one_writer, written_atomically
from patchkit._static.gate.drift import first_body
from patchkit._static.parsing.fingerprint import is_recorded
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.releases import read

_FirstReads = dict[tuple[Target, str], tuple[str, str]]
"""By symbol and release: the source that it was first read from, and its fingerprint there."""


class Entry(NamedTuple):
    """What became of one symbol of one patch in one release."""

    id: str
    symbol: str
    version: str
    outcome: Literal["new", "changed", "unchanged", "missing", "unknown"]
    reason: str = ""


def lock_set(
    patch_set: PatchSet,
    releases: Sequence[Release],
    path: Path,
    only: Collection[str] | None = None,
) -> list[Entry]:
    """Update the file for these releases. Records of other releases and other sets stay.

    With ``only``, so do those of every patch whose id it does not hold.
    """
    try:
        with one_writer(path.resolve()):
            lock = Lock(deepcopy(read_lock(path).sets))
            entries = _update(lock, patch_set, releases, only)
            with written_atomically(path.resolve()) as file:
                file.write(lock.text().encode())
    except OSError as error:
        raise UsageError(f"cannot write the lock file {path}: {error.strerror}") from error
    return entries


def _update(
    lock: Lock, patch_set: PatchSet, releases: Sequence[Release], only: Collection[str] | None
) -> list[Entry]:
    patches = [patch for patch in patch_set if only is None or patch.id in only]
    records = {} if only is None else dict(lock.sets.get(patch_set.name, {}))
    records |= {p.id: _still_declared(p, lock.records(patch_set.name, p.id)) for p in patches}
    entries: list[Entry] = []
    first_reads: _FirstReads = {}
    for release in releases:
        with read(release) as facts:
            for patch in patches:
                if in_range(patch.versions, release.version) is not False:
                    entries += _record(patch, records[patch.id], release, facts, first_reads)
    lock.sets[patch_set.name] = {id: found for id, found in records.items() if found}
    return entries


def _still_declared(patch: Patch, records: Records) -> Records:
    symbols = {str(place) for places in reviewed_symbols(patch) for place in places}
    kept = {
        symbol: {v: mark for v, mark in marks.items() if in_range(patch.versions, v) is not False}
        for symbol, marks in records.items()
        if symbol in symbols
    }
    return {symbol: marks for symbol, marks in kept.items() if marks}


def _record(
    patch: Patch, records: Records, release: Release, facts: SourceFacts, first_reads: _FirstReads
) -> Iterator[Entry]:
    for places in dict.fromkeys(reviewed_symbols(patch)):
        found = first_body(places, facts)
        if found is None:
            yield _unrecorded(patch, places, release, facts)
            continue
        place, body = found
        origin, mark = first_reads.setdefault(
            (place, release.label), (release.origin, body.fingerprint)
        )
        if mark != body.fingerprint:
            raise UsageError(
                f"{origin} and {release.origin} are both {release} but differ in {place}, and a "
                "lock holds one record for each release; tell them apart with PATH@VERSION"
            )
        marks = records.setdefault(str(place), {})
        before, marks[release.label] = marks.get(release.label), body.fingerprint
        keep_body(body.fingerprint, body.text)
        entry = Entry(patch.id, str(place), release.label, "new")
        if before:
            is_same = is_recorded(body.nodes, [before])
            entry = entry._replace(outcome="unchanged" if is_same else "changed")
        yield entry


def _unrecorded(
    patch: Patch, places: Sequence[Target], release: Release, facts: SourceFacts
) -> Entry:
    place = next((place for place in places if facts.exists(place) is not False), None)
    if place is None:
        reason = with_hint(f"{release} lacks it", facts.hint(places[0]))
        return Entry(patch.id, str(places[0]), release.label, "missing", reason)
    reason = facts.find(place).doubt or f"it has no body in the source of {release}"
    return Entry(patch.id, str(place), release.label, "unknown", reason)
