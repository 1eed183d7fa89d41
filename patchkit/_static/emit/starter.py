"""From the rows of an audit to a module that defines ``PATCHES``."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from patchkit._static.audit.project import ImportRoot
from patchkit._static.audit.rows import NamedRow
from patchkit._static.emit.answers import Answers
from patchkit._static.emit.claims import settle
from patchkit._static.emit.drafts import Draft
from patchkit._static.emit.near_copies import NearCopies
from patchkit._static.emit.routes import IN_WORKER, Route, Routes
from patchkit._static.emit.swaps import Swaps
from patchkit._static.emit.text import module_text
from patchkit._static.emit.timeline import Timeline
from patchkit._static.emit.values import value_of
from patchkit._static.emit.vetting import vetted
from patchkit._static.parsing.syntax import last_name
from patchkit._static.plugin.names import spelling
from patchkit._static.sources import Release
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined
from patchkit._static.symbols.releases import read


def declarations(
    roots: Sequence[ImportRoot],
    rows: Sequence[NamedRow],
    releases: list[Release],
    name: str,
    host: str,
) -> tuple[str, str]:
    """The module's text, and a line that sums it up."""
    timeline = Timeline((scan.module.text for root in roots for scan in root.scans), releases)
    patches = [row for row in rows if row.site.kind == "patch"]
    with ExitStack() as stack:
        hosts = {release: stack.enter_context(read(release)) for release in releases}
        drafters = [_Drafter(root, patches, hosts, timeline) for root in roots]
        drafts = [draft for drafter in drafters for draft in drafter.drafts]
        settle(drafts)
        for drafter in drafters:
            drafter.write_edits()
    text = vetted(lambda: module_text(drafts, timeline, name, host), roots, releases, timeline)
    count = Counter("comment" if d.comment else "off" if d.off else "on" for d in drafts)
    edits = [len(draft.edits) for draft in drafts if draft.edits and not draft.comment]
    return text, (
        f"{count['on']} on, {count['off']} switched off, {count['comment']} left as comments; "
        f"{len(edits)} written as edits ({sum(edits)} in all)"
    )


class _Drafter:
    """Drafts the patches of one import root."""

    def __init__(
        self,
        root: ImportRoot,
        rows: Sequence[NamedRow],
        hosts: Mapping[Release, SourceFacts],
        timeline: Timeline,
    ) -> None:
        self._root, self._hosts, self._timeline = root, hosts, timeline
        modules = {scan.module for scan in root.scans}
        self._rows = [row for row in rows if row.site.module in modules]
        answers = Answers(root.plugin.resolver, hosts, timeline)
        self._routes = Routes(root, answers, timeline.always, [row.site for row in self._rows])
        by_module = defaultdict(list)
        for row in self._rows:
            by_module[row.site.module].append(row)
        self._swaps = {
            module: Swaps(self._routes.file(module), own, self._routes)
            for module, own in by_module.items()
        }
        self.drafts = [draft for row in self._rows for draft in self._draft(row)]

    def write_edits(self) -> None:
        patched = [row.target for row in self._rows]
        copies = NearCopies(self._root.plugin.facts, self._routes.file, patched)
        for draft in self.drafts:
            is_alone = not (draft.comment or draft.is_temporary or draft.has_rival)
            if draft.kind == "Replace" and is_alone:
                draft.edits = copies.edits(draft, [self._hosts[r] for r in self._audited(draft)])

    def _audited(self, draft: Draft) -> list[Release]:
        return [release for release in self._hosts if draft.versions & self._timeline.at(release)]

    def _draft(self, row: NamedRow) -> Iterator[Draft]:
        file, swaps = self._routes.file(row.site.module), self._swaps[row.site.module]
        draft, value = Draft(row, file), value_of(file, row.site)
        routes, undone_at = self._routes.to(row.site), swaps.undoing(row)
        swap = f"the plugin swaps this only for a while ({undone_at}); use a Wrap with `during`"
        if swaps.restores(row):
            draft.comment = "that restores the original, and is no patch"
        elif swaps.saves(row):
            draft.comment = "that saves the original, and is no patch: keep it, or use a Wrap"
        elif not routes:
            draft.comment = "as far as the source tells, that never runs on these releases"
        elif value is None:
            draft.comment = swap if undone_at else "give its value a name"
            if not undone_at and (best := min(routes, key=_rank)).provisos - {IN_WORKER}:
                draft.comment += f"; {_condition(best)}"
        if draft.comment or value is None:
            yield draft
            return
        draft.value, draft.is_temporary = value, bool(undone_at)
        for part in _split(draft, routes):
            part.off = swap if undone_at else part.off or self._lost_original(part)
            self._choose_kind(part)
            yield part

    def _lost_original(self, draft: Draft) -> str:
        """Once declarations take over, the function that saves the original is no longer called."""
        file, site = draft.file, draft.row.site
        found = (
            self._root.plugin.facts.find(draft.value.symbol).things if draft.value.symbol else ()
        )
        read = {last_name(n) for t in found if isinstance(t, Defined) for n in ast.walk(t.node)}
        for node in file.nodes if site.unit.name else ():
            is_global = isinstance(node, ast.Name) and node.id in file.rebound
            if not (is_global or isinstance(node, ast.Attribute)) or last_name(node) not in read:
                continue
            value = getattr(file.parents[node], "value", None)
            is_set = isinstance(getattr(node, "ctx", None), ast.Store) and value
            is_saved = is_set and value and file.spelling(value) == spelling(draft.row.target)
            if (is_saved or (is_set and is_global)) and file.unit(node) == site.unit:
                return f"its value needs {last_name(node)}, set at {file.place(node)}; use a Wrap"
        return ""

    def _choose_kind(self, draft: Draft) -> None:
        row, audited = draft.row, self._audited(draft)
        present = [outcome.present for outcome in row.outcomes if outcome.release in audited]
        if not audited:
            draft.notes.append("Not checked: no audited release lies in its range.")
        if row.site.how == "module":
            draft.kind = "AliasModule"
            if not draft.value.symbol or spelling(draft.value.symbol) == str(row.target):
                draft.comment = "give its value a name"
            elif not self._is_module(draft) or (present and all(present)):
                draft.comment = "AliasModule can only give a new path to a module that has one"
        elif last_name(draft.file.node_of(row.site)) == "setdefault" or {*present} == {False}:
            draft.kind = "Add"
        # The engine gives a plain function the form of what it replaces, and no other.
        for facts in (self._hosts[release] for release in audited if draft.value.form):
            original = routine_of(facts.resolver, facts.find(row.target))
            if original is None or original.form != draft.value.form:
                draft.comment = f"give the {draft.value.form} a name"

    def _is_module(self, draft: Draft) -> bool:
        name = spelling(draft.value.symbol) if draft.value.symbol else ""
        plugin = self._root.plugin
        return not plugin.facts.tree.holds(name.partition(".")[0]) or bool(plugin.scan(name))


def _rank(route: Route) -> tuple[int, bool, tuple[int, ...]]:
    return len(route.provisos - {IN_WORKER}), IN_WORKER in route.provisos, route.order


def _condition(route: Route) -> str:
    provisos = sorted(map(str, route.provisos - {IN_WORKER}))
    return f"the plugin makes this patch only where {' and '.join(provisos)}" if provisos else ""


def _split(draft: Draft, routes: list[Route]) -> list[Draft]:
    """One draft for the versions on which it is on, one for workers, one for where it is off."""
    parts: dict[tuple[bool, bool], Draft] = {}
    left = -1
    for route in sorted(routes, key=_rank):
        if versions := route.versions & left:
            off, in_worker = _condition(route), IN_WORKER in route.provisos
            fresh = replace(draft, order=route.order, off=off, in_worker=in_worker)
            fresh.notes, fresh.waive = [], {}
            parts.setdefault((bool(off), in_worker and not off), fresh).versions |= versions
            left &= ~versions
    return list(parts.values())
