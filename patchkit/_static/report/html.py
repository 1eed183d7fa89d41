"""The matrix as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from patchkit._static.gate.advice import advise
from patchkit._static.gate.results import Matrix, Result
from patchkit._static.report.cells import Detail, cell, details, status_of, tally, title

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1f2328; --faint: #636c76; --line: #d8dee4;
  --ok: #1a7f37; --broken: #cf222e; --drifted: #8a5c00; --unknown: #7a45d0; --obsolete: #0969da; }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --ink: #e6edf3; --faint: #9198a1;
  --line: #353b44; --ok: #4ac26b; --broken: #ff8182; --drifted: #e3b341; --unknown: #c8a2ff;
  --obsolete: #6cb6ff; } }
body { font: 15px/1.5 system-ui, sans-serif; background: var(--page); color: var(--ink);
  max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin-top: 2rem; }
code, pre { font: 13px/1.45 ui-monospace, monospace; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid var(--line); white-space: nowrap; }
th { text-align: left; } tbody th { font-weight: normal; }
tr > :first-child { position: sticky; left: 0; background: var(--page); }
td[class], th.release { text-align: center; } td a { color: inherit; }
.ok { color: var(--ok); } .broken { color: var(--broken); } .drifted { color: var(--drifted); }
.unknown { color: var(--unknown); } .obsolete { color: var(--obsolete); }
.out-of-range, .ignored, .faint { color: var(--faint); }
td.broken, td.drifted, td.unknown, td.obsolete, pre .ok, pre .broken {
  background: color-mix(in srgb, currentColor 11%, transparent); }
td.broken, td.drifted { font-weight: 600; }
article { border-top: 1px solid var(--line); padding: .6rem; overflow-wrap: anywhere; }
article:target { outline: 2px solid var(--obsolete); } article p { margin: .2rem 0; }
pre { overflow-x: auto; border: 1px solid var(--line); padding: .5rem; }
nav ul { margin: .3rem 0 .8rem; } nav a { color: inherit; overflow-wrap: anywhere; }
.signature { border-left: 2px solid var(--line); padding-left: .6rem; }
pre span { display: block; } summary { cursor: pointer; color: var(--faint); }
"""
_DIFF_CLASS = {"+": "ok", "-": "broken", "@": "faint"}
_LONGEST_OPEN_DIFF = 30


def render(matrices: Sequence[Matrix]) -> str:
    """The page of ``check``."""
    return page("; ".join(map(title, matrices)), (x for m in matrices for x in _section(m)))


def page(heading: str, body: Iterable[str]) -> str:
    """A whole page around these lines of HTML."""
    head = [
        "<!doctype html>",
        '<html lang="en">',
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(heading)}</title>",
        f"<style>{_STYLE}</style>",
    ]
    text = "\n".join([*head, *body, "</html>"])
    # ASCII output is valid as the UTF-8 that the page declares, whatever stdout's encoding is.
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _section(matrix: Matrix) -> Iterator[str]:
    found = {f"{matrix.patch_set.name}-{n}": d for n, d in enumerate(details(matrix), start=1)}
    yield f"<h1>{escape(title(matrix))}</h1>"
    yield f'<p class="faint">{tally(map(status_of, matrix.results))}</p>'
    yield '<div class="scroll"><table><thead><tr><th>Patch</th><th>Range</th>'
    yield from (f'<th class="release">{escape(r.label)}</th>' for r in matrix.releases)
    yield "</tr></thead><tbody>"
    for id, row in matrix.rows.items():
        patch = matrix.patch_set[id]
        yield f'<tr><th scope="row" title="{escape(patch.why)}"><code>{escape(id)}</code></th>'
        yield f"<td><code>{escape(patch.versions or 'any')}</code></td>"
        yield from (_cell(result, found) for result in row)
        yield "</tr>"
    yield "</tbody></table></div>"
    if advice := list(advise(matrix)):
        yield "<h2>Ranges</h2><ul>"
        yield from (f"<li><code>{escape(a.id)}</code>: {escape(a.message)}</li>" for a in advice)
        yield "</ul>"
    if found:
        yield "<h2>Findings</h2>"
    for anchor, detail in found.items():
        yield from _article(anchor, detail, matrix.spell(detail.versions))


def _cell(result: Result, found: dict[str, Detail]) -> str:
    status, text = status_of(result), cell(result)
    for anchor, detail in found.items():
        is_about_it = result.patch.id in detail.ids and result.release.label in detail.versions
        if is_about_it and detail.status == status:
            text = f'<a href="#{anchor}" title="{escape(detail.message)}">{text}</a>'
            break
    return f'<td class="{status!s}">{text}</td>'


def _article(anchor: str, detail: Detail, versions: str) -> Iterator[str]:
    yield f'<article id="{anchor}"><p><code>{escape(", ".join(detail.ids))}</code>:'
    yield f'<b class="{detail.status}">{detail.status}</b> on {escape(versions)}'
    yield f'<span class="faint">({detail.kind})</span></p><p>{escape(detail.message)}</p>'
    yield from diff_box(detail.diff)
    yield "</article>"


def diff_box(diff: str) -> Iterator[str]:
    """A diff that can be folded."""
    if lines := diff.splitlines():
        spans = (f'<span class="{_DIFF_CLASS.get(x[:1], "")}">{escape(x)}</span>' for x in lines)
        opened = " open" if len(lines) <= _LONGEST_OPEN_DIFF else ""
        yield f"<details{opened}><summary>Upstream diff, {len(lines)} lines</summary>"
        yield f"<pre>{''.join(spans)}</pre></details>"
