"""Compares bodies with the lock, and finds the reviewed text to show a diff against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Patch, Target, release_of
from patchkit._errors import UsageError
from patchkit._static.files.lockfile import Records, reviewed_symbols
from patchkit._static.files.storage import keep_body, kept_body
from patchkit._static.parsing.diffs import Difference, differences
from patchkit._static.parsing.fingerprint import is_recorded
from patchkit._static.sources import Release, Say
from patchkit._static.sources.fetch import index_releases
from patchkit._static.symbols.facts import Body, SourceFacts


def first_body(places: Sequence[Target], facts: SourceFacts) -> tuple[Target, Body] | None:
    """The first of the places that has a body in the release, with that body."""
    return next(((place, body) for place in places if (body := facts.body(place))), None)


def lacks_review(patch: Patch, records: Records, facts: SourceFacts) -> bool:
    """Whether the patch depends on a body that ``lock`` could record, and has not."""
    return any(
        not any(records.get(str(place)) for place in places) and first_body(places, facts)
        for places in reviewed_symbols(patch)
    )


class Drift:
    """Compares the host's bodies with those that the lock file records."""

    def __init__(self, releases: Sequence[Release], say: Say) -> None:
        self._releases, self._say = releases, say
        self._texts: dict[str, str] = {}
        self._fetched: dict[str, list[Release]] = {}

    def check(
        self, patch: Patch, records: Records, release: Release, facts: SourceFacts, diffs: bool
    ) -> Iterator[Finding]:
        for places in reviewed_symbols(patch):
            reviews = [
                (version, place, mark)
                for place in places
                for version, mark in records.get(str(place), {}).items()
            ]
            if not reviews:
                continue
            version, old_place, mark = min(reviews, key=lambda r: _remoteness(r[0], release))
            reviewed = f"{release.host} {version}"
            found = first_body(places, facts)
            if found is None:
                yield from _gone(places, facts, release, reviewed)
            elif is_recorded(found[1].nodes, [known for _, _, known in reviews]):
                self._texts[found[1].fingerprint] = found[1].text
                keep_body(found[1].fingerprint, found[1].text)
            else:
                place, body = found
                wording = "the body of {subject} in {host} differs from that reviewed in {wanted}"
                old = self._reviewed_text(version, old_place, mark, release) if diffs else ""
                finding = Finding(Kind.BODY_CHANGED, wording, place, reviewed, host=str(release))
                if old is None:
                    hint = f"check against {release.host}=={version} too, to see the diff"
                    finding = finding._replace(hint=hint)
                changed = list(differences(old, body.text, reviewed, str(release))) if old else []
                for member, diff in changed or [Difference("", "")]:
                    subject = f"{place}.{member}" if member else place
                    yield finding._replace(subject=subject, diff=diff)

    def _reviewed_text(self, version: str, place: Target, mark: str, new: Release) -> str | None:
        if text := self._texts.get(mark) or kept_body(mark):
            return text
        for release in self._holders(version, new):
            with release.open() as tree:
                body = SourceFacts(tree).body(place)
            if body and is_recorded(body.nodes, [mark]):
                self._texts[mark] = body.text
                keep_body(mark, body.text)
                return body.text
        return None

    def _holders(self, version: str, new: Release) -> Iterator[Release]:
        yield from (release for release in self._releases if release.label == version)
        # Fetch the reviewed release only if the new one came from an index too.
        if new.from_index and version not in self._fetched:
            self._fetched[version] = []
            with suppress(InvalidSpecifier, UsageError):
                wanted = SpecifierSet(f"=={version}")
                self._fetched[version] = index_releases(new.host, wanted, self._say)
        yield from self._fetched.get(version, ())


def _gone(
    places: Sequence[Target], facts: SourceFacts, release: Release, reviewed: str
) -> Iterator[Finding]:
    """A finding if a reviewed body has left the host's source, whatever may stand in for it."""
    remains = (place for place in places if facts.exists(place) is not False)
    place = next(remains, None)
    if place and facts.covers(place):
        wording = "{subject} was reviewed in {wanted}, and {host} no longer defines it"
        yield Finding(Kind.BODY_CHANGED, wording, place, reviewed, host=str(release))


def _remoteness(version: str, release: Release) -> tuple[bool, tuple[int, ...]]:
    """Sorts the newest review before the release first, then the oldest after it."""
    reviewed = release_of(version) or Version("0")
    parts = (*reviewed.release, 0, 0, 0)[:4]
    is_later = release.number is not None and reviewed > release.number
    return is_later, parts if is_later else tuple(-part for part in parts)
