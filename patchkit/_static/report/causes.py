"""An audit for people: each change in the host once, with the sites that it affects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

from patchkit._static.audit.rows import Audit, Judgement
from patchkit._static.plugin.ignores import KINDS
from patchkit._static.report.cells import ORDER, tally
from patchkit._static.report.github import annotation
from patchkit._static.report.markdown import diff_block, escaped
from patchkit._static.report.page import diff_box, page
from patchkit._static.report.terminal import diff_lines, paint


class Remark(NamedTuple):
    message: str
    diff: str


@dataclass
class Cause:
    subject: str
    verdict: str
    versions: tuple[str, ...]
    sites: dict[Remark, dict[str, None]] = field(default_factory=dict)
    """As ``file:line: kind``, in order and each once."""

    @property
    def where(self) -> str:
        return f"on {', '.join(self.versions)}"


def causes(audit: Audit, everything: bool) -> list[Cause]:
    found: dict[object, Cause] = {}
    for row in audit.rows:
        alike: dict[tuple[str, str, Remark], list[str]] = {}
        for outcome in (o for o in row.outcomes if everything or o.is_notable):
            key = str(outcome.cause or row.target), str(outcome.verdict), _remark(outcome)
            alike.setdefault(key, []).append(outcome.release.label)
        for (subject, verdict, remark), versions in alike.items():
            head = subject, verdict, tuple(versions)
            sites = found.setdefault(head, Cause(*head)).sites.setdefault(remark, {})
            sites[f"{row.file}:{row.site.line}: {row.site.kind}"] = None
    return sorted(found.values(), key=lambda cause: (ORDER.index(cause.verdict), cause.subject))


def _remark(outcome: Judgement) -> Remark:
    release = outcome.release
    return Remark(outcome.message.replace(str(release), release.host), outcome.diff)


def text(audit: Audit, everything: bool) -> str:
    lines = []
    for cause in causes(audit, everything):
        lines.append(f"{cause.subject}: {paint(cause.verdict, cause.verdict)} {cause.where}")
        for (message, diff), sites in cause.sites.items():
            lines += [f"  {message}"] if message else []
            lines += [*(f"    {site}" for site in sites), *diff_lines(diff)]
        lines.append("")
    return "\n".join([*lines, *_idle(audit), *_summary(audit)])


def markdown(audit: Audit, everything: bool) -> str:
    lines = [f"## {escaped(_title(audit))}", "", *(f"- {escaped(x)}" for x in _summary(audit))]
    for cause in causes(audit, everything):
        lines += ["", f"### {escaped(f'{cause.subject}: {cause.verdict} {cause.where}')}", ""]
        for (message, diff), sites in cause.sites.items():
            lines.append(f"- {escaped(message or cause.verdict)}")
            lines += [*(f"  - {escaped(site)}" for site in sites), *diff_block(diff)]
    if audit.idle_ignores:
        lines += ["", "### Unused ignores", "", *(f"- {escaped(x)}" for x in _idle(audit))]
    return "\n".join(lines)


def html(audit: Audit, everything: bool) -> str:
    body = [f"<h1>{escape(_title(audit))}</h1>"]
    body += [f'<p class="faint">{escape(line)}</p>' for line in _summary(audit)]
    for cause in causes(audit, everything):
        body.append(f"<article><p><code>{escape(cause.subject)}</code>:")
        body.append(f'<b class="{cause.verdict}">{cause.verdict}</b> {escape(cause.where)}</p>')
        for (message, diff), sites in cause.sites.items():
            items = "".join(f"<li><code>{escape(site)}</code></li>" for site in sites)
            body += [f"<p>{escape(message)}</p><ul>{items}</ul>", *diff_box(diff)]
        body.append("</article>")
    if audit.idle_ignores:
        body += ["<h2>Unused ignores</h2>", *(f"<p>{escape(x)}</p>" for x in _idle(audit))]
    return page(_title(audit), body)


def github(audit: Audit, everything: bool) -> str:
    """Site by site, since each annotation stands at its line."""
    lines = [
        annotation(
            outcome.verdict,
            f"{row.site.kind} of {row.target} is {outcome.verdict} on {outcome.release.label}",
            f"{outcome.message}\n{outcome.diff}".rstrip(),
            (row.file, row.site.line),
        )
        for row in audit.rows
        for outcome in row.outcomes
        if outcome.is_notable
    ]
    idle = audit.idle_ignores
    lines += [annotation("advice", "Unused ignore", i.message, (i.file, i.line)) for i in idle]
    return "\n".join(lines)


def _title(audit: Audit) -> str:
    since = f", since {audit.since.label}" if audit.since else ""
    return f"Audit against {audit.releases[0].host}{since}"


def _idle(audit: Audit) -> Iterator[str]:
    return (f"{ignore.file}:{ignore.line}: {ignore.message}" for ignore in audit.idle_ignores)


def _summary(audit: Audit) -> Iterator[str]:
    count = Counter(row.site.kind for row in audit.rows)
    others = ", ".join(f"{count[kind]} {kind}" for kind in KINDS[2:] if count[kind])
    named = f"Imports: {count['import']}. Hand-made patches: {count['patch']}."
    yield f"{named} Other sites: {others}." if others else named
    for column, release in enumerate(audit.releases):
        outcomes = [row.outcomes[column] for row in audit.rows]
        if audit.since is None:
            yield f"{release}: {tally(outcome.verdict for outcome in outcomes)}"
            continue
        worse = [outcome.verdict for outcome in outcomes if outcome.is_notable]
        old = sum(outcome.is_old and outcome.verdict.fails for outcome in outcomes)
        line = f"{release}: {tally(worse) if worse else 'nothing worse'} since {audit.since.label}"
        yield f"{line}; {old} more broken there already" if old else line
