"""An audit for people: each change in the host once, with the sites that it affects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from typing import NamedTuple

from patchkit._checks.findings import describe
from patchkit._static.audit.rows import KINDS, Audit, Judgement
from patchkit._static.gate.results import GateVerdict
from patchkit._static.report.cells import ORDER, tally
from patchkit._static.report.github import annotation
from patchkit._static.report.html import diff_box, page
from patchkit._static.report.markdown import Diff, code, comment, escaped
from patchkit._static.report.terminal import diff_lines, paint
from patchkit._static.uses.context import Declaration


class Remark(NamedTuple):
    """What is wrong at some sites, in words that hold for each release of its cause."""

    message: str
    diff: str


@dataclass
class Cause:
    """One change in the host, with the sites that it affects."""

    subject: str
    verdict: str
    versions: tuple[str, ...]
    declarations: list[tuple[str, Declaration]]
    """The subject as declared in the last release that the plugin fitted, and where it fails."""
    sites: dict[Remark, dict[str, None]] = field(default_factory=dict)
    """For each remark, its sites as ``file:line: kind``, in order and each once."""

    @property
    def where(self) -> str:
        """The releases, for a heading."""
        return f"on {', '.join(self.versions)}"

    def signatures(self) -> Iterator[tuple[str, str]]:
        """Each declaration's place and signature. Of two that are alike, only the later."""
        texts = [declaration.signature for _, declaration in self.declarations]
        for version, (path, line, signature) in self.declarations[len(texts) - len(set(texts)) :]:
            yield f"{version}, {path}:{line}", signature


def causes(audit: Audit, everything: bool) -> list[Cause]:
    """The causes, the worst first. Without ``everything``, only those that need attention."""
    found: dict[object, Cause] = {}
    for row in audit.rows:
        alike: dict[tuple[str, str, Remark], list[Judgement]] = {}
        for outcome in (o for o in row.outcomes if everything or o.is_notable):
            key = str(outcome.cause or row.target), str(outcome.verdict), _remark(outcome)
            alike.setdefault(key, []).append(outcome)
        for (subject, verdict, remark), outcomes in alike.items():
            head = subject, verdict, tuple(outcome.release.label for outcome in outcomes)
            cause = found.setdefault(head, Cause(*head, _declarations(outcomes[0])))
            cause.sites.setdefault(remark, {})[f"{row.file}:{row.site.line}: {row.kind}"] = None
    return sorted(found.values(), key=lambda cause: (ORDER.index(cause.verdict), cause.subject))


def _remark(outcome: Judgement) -> Remark:
    release = outcome.release
    return Remark(
        describe(f.in_any_release(str(release), release.host) for f in outcome.findings),
        outcome.diff,
    )


def _declarations(outcome: Judgement) -> list[tuple[str, Declaration]]:
    found = [outcome.earlier] if outcome.earlier and outcome.verdict is GateVerdict.BROKEN else []
    found += [(outcome.release, outcome.declaration)] if outcome.declaration else []
    return [(release.label, declaration) for release, declaration in found]


def text(audit: Audit, everything: bool) -> str:
    """The report for a terminal."""
    lines = list(_summary(audit))
    for cause in causes(audit, everything):
        lines += ["", f"{cause.subject}: {paint(cause.verdict, cause.verdict)} {cause.where}"]
        lines += [f"  {place}: {signature}" for place, signature in cause.signatures()]
        for (message, diff), sites in cause.sites.items():
            lines += [f"  {message}"] if message else []
            lines += [*(f"    {site}" for site in sites), *diff_lines(diff)]
    for heading, items in _appendices(audit, everything):
        lines += ["", heading, *(f"  {item}" for item in items)]
    return "\n".join(lines)


def markdown(audit: Audit, everything: bool) -> str:
    """The report as a comment on a pull request."""
    head = [f"## {escaped(_title(audit))}", "", *(f"- {escaped(x)}" for x in _summary(audit))]
    entries = []
    for cause in causes(audit, everything):
        lines: list[str | Diff] = [
            "",
            f"### {escaped(f'{cause.subject}: {cause.verdict} {cause.where}')}",
            "",
        ]
        lines += [
            f"- {escaped(place)}: {code(signature)}" for place, signature in cause.signatures()
        ]
        for (message, diff), sites in cause.sites.items():
            lines.append(f"- {escaped(message or cause.verdict)}")
            lines += [*(f"  - {escaped(site)}" for site in sites), Diff(diff)]
        entries.append(lines)
    for heading, items in _appendices(audit, everything):
        entries.append(["", f"### {heading}", "", *(f"- {escaped(item)}" for item in items)])
    return comment(head, entries)


def html(audit: Audit, everything: bool) -> str:
    """The report as one page, with an index."""
    found = dict(enumerate(causes(audit, everything), start=1))
    body = [f"<h1>{escape(_title(audit))}</h1>"]
    body += [f'<p class="faint">{escape(line)}</p>' for line in _summary(audit)]
    for verdict, group in groupby(found.items(), lambda item: item[1].verdict):
        links = [
            f'<li><a href="#cause-{n}"><code>{escape(c.subject)}</code></a></li>' for n, c in group
        ]
        opened = " open" if verdict == "broken" or len(links) == len(found) else ""
        body.append(
            f'<nav><details{opened}><summary><b class="{verdict}">{verdict}</b>: '
            f"{len(links)} of the host's names</summary>"
        )
        body.append(f"<ul>{''.join(links)}</ul></details></nav>")
    for number, cause in found.items():
        body.append(f'<article id="cause-{number}"><p><code>{escape(cause.subject)}</code>:')
        body.append(f'<b class="{cause.verdict}">{cause.verdict}</b> {escape(cause.where)}</p>')
        for place, signature in cause.signatures():
            body.append(
                f'<p class="signature"><span class="faint">{escape(place)}</span><br>'
                f"<code>{escape(signature)}</code></p>"
            )
        for (message, diff), sites in cause.sites.items():
            items = "".join(f"<li><code>{escape(site)}</code></li>" for site in sites)
            body += [f"<p>{escape(message)}</p><ul>{items}</ul>", *diff_box(diff)]
        body.append("</article>")
    for heading, lines in _appendices(audit, everything):
        body += [f"<h2>{heading}</h2>", *(f"<p>{escape(line)}</p>" for line in lines)]
    return page(_title(audit), body)


def github(audit: Audit, everything: bool) -> str:
    """The report as workflow annotations: site by site, since each stands at its line."""
    lines = [
        annotation(
            outcome.verdict,
            f"{row.kind} of {row.target} is {outcome.verdict} on {outcome.release.label}",
            f"{outcome.message}\n{outcome.diff}".rstrip(),
            (row.file, row.site.line),
        )
        for row in audit.rows
        for outcome in row.outcomes
        if outcome.is_notable
    ]
    idle = audit.idle_ignores
    lines += [annotation("advice", "Unused ignore", i.message, (i.file, i.line)) for i in idle]
    lines += [annotation("advice", "Unchecked names", _unchecked(audit), None)] * bool(
        audit.unchecked
    )
    return "\n".join(lines)


def _title(audit: Audit) -> str:
    since = f", since {audit.since.label}" if audit.since else ""
    return f"Audit against {audit.releases[0].host}{since}"


def _appendices(audit: Audit, everything: bool) -> Iterator[tuple[str, list[str]]]:
    if audit.idle_ignores:
        yield "Unused ignores", [f"{i.file}:{i.line}: {i.message}" for i in audit.idle_ignores]
    if audit.unchecked and everything:
        yield "Unchecked", [f"{file}:{line}: {code}" for file, line, code in audit.unchecked]


def _unchecked(audit: Audit) -> str:
    count = len(audit.unchecked)
    more = ", in strings or computed at run time; --all lists them" if count else ""
    return f"Unchecked host names: {count}{more}."


def _summary(audit: Audit) -> Iterator[str]:
    for column, release in enumerate(audit.releases):
        outcomes = [row.outcomes[column] for row in audit.rows]
        if audit.since is None:
            yield f"{release}: {tally(outcome.verdict for outcome in outcomes)}"
            continue
        worse = [outcome.verdict for outcome in outcomes if outcome.is_notable]
        old = sum(outcome.is_old and outcome.verdict.fails for outcome in outcomes)
        line = f"{release}: {tally(worse) if worse else 'nothing worse'} since {audit.since.label}"
        yield f"{line}; {old} more broken there already" if old else line
    count = Counter(row.kind for row in audit.rows)
    others = ", ".join(f"{count[kind]} {kind}" for kind in KINDS[2:] if count[kind])
    named = f"Imports: {count['import']}. Hand-made patches: {count['patch']}."
    yield f"{named} Other sites: {others}." if others else named
    yield _unchecked(audit)
