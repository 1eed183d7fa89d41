"""The plugin's side of a patch: what a ``Ref`` names, and what that imports from the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from patchkit._checks.findings import Finding, Kind
from patchkit._checks.fit import ValueFacts
from patchkit._checks.hints import with_hint
from patchkit._checks.rules import is_added
from patchkit._declare import Host, Target
from patchkit._static.files.trees import ImportPath
from patchkit._static.plugin.reach import Exposure, Plugin, Reach
from patchkit._static.plugin.scanner import Owns
from patchkit._static.symbols import classes
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined


class ReplacementFacts(NamedTuple):
    value: ValueFacts
    findings: list[Finding]


class ReplacementReader:
    """Reads replacements from source, because importing one would import the host."""

    def __init__(self, is_host: Owns) -> None:
        self._is_host = is_host
        self._plugins: dict[str, Plugin] = {}

    def read(
        self, symbol: Target, host: Host, facts: SourceFacts, added: Collection[str]
    ) -> ReplacementFacts:
        plugin = None if facts.covers(symbol) else self._plugin(symbol)
        source = plugin.facts if plugin else facts
        found = source.find(symbol)
        if plugin and symbol.module in plugin.resolver.unreadable:
            problem = plugin.resolver.unreadable[symbol.module]
            finding = Finding(Kind.MISSING_IMPORT, problem, waivable=False)
            return ReplacementFacts(ValueFacts(None, ()), [finding])
        findings = []
        if found.exists is False:
            where = "does not exist" if plugin else f"is not in {host}"
            message = with_hint(f"the patch refers to {symbol}, which {where}", source.hint(symbol))
            findings.append(Finding(Kind.MISSING_IMPORT, message, waivable=False))
        elif not found.things:
            doubt = f"the patch refers to {symbol}, which cannot be read: {found.doubt}"
            findings.append(Finding(Kind.MISSING_IMPORT, doubt, certain=False))
        if plugin:
            findings += _missing_imports(plugin, symbol, host, facts, added)
        homes = (thing.module for thing in found.things if isinstance(thing, Defined))
        routine = classes.routine_of(source.resolver, found, with_code=True)
        return ReplacementFacts(ValueFacts(routine, (module.code for module in homes)), findings)

    def _plugin(self, symbol: Target) -> Plugin:
        package = symbol.module.partition(".")[0]
        if package not in self._plugins:
            self._plugins[package] = Plugin(ImportPath(only=package), self._is_host)
        return self._plugins[package]


def _missing_imports(
    plugin: Plugin, symbol: Target, host: Host, facts: SourceFacts, added: Collection[str]
) -> Iterator[Finding]:
    """What loading or calling the symbol takes from the host, also through the plugin's modules."""
    reach = Reach(plugin, host, facts)
    starts = [*plugin.units(symbol, is_import=True), *plugin.units(symbol, is_import=False)]
    reported = set()
    for unit, reached in reach.spread(dict.fromkeys(starts, Exposure.FAILS), strict=True).items():
        scanned = plugin.scan(unit.module)
        for site in scanned.sites if scanned else ():
            if site.unit != unit or site.kind != "import":
                continue
            exposure = min(reached, reach.of_site(site))
            target = facts.imported_part(site.target) if site.how == "attribute" else site.target
            if target is None or exposure < Exposure.MAY_FAIL or is_added(target, added):
                continue
            if facts.exists(target) is False and (target, exposure) not in reported:
                reported.add((target, exposure))
                message = f"{site.module.path}:{site.line} needs {target}, which {host} lacks"
                certain = exposure is Exposure.FAILS
                message += "" if certain else ", under a condition that cannot be decided"
                yield Finding(Kind.MISSING_IMPORT, with_hint(message, facts.hint(target)), certain)
