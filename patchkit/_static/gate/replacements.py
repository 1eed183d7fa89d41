"""The plugin's side of a patch: what a ``Ref`` names, and what that imports from the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from patchkit._checks.findings import Finding, Kind
from patchkit._checks.fit import ValueFacts
from patchkit._checks.rules import is_added
from patchkit._declare import Host, Target
from patchkit._static.gate.installed_code import InstalledCode, package_of
from patchkit._static.plugin.reach import Exposure
from patchkit._static.symbols.classes import routine_of
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined
from patchkit._static.uses.subclasses import subclass_info


class ReplacementReader:
    """Reads what a patch's ``Ref`` names, under one release."""

    def __init__(self, code: InstalledCode, host: Host, facts: SourceFacts) -> None:
        self._code, self._host, self._facts = code, host, facts
        self._settings = code.enter(host, facts)

    def value(self, symbol: Target) -> ValueFacts:
        setting = self._settings.get(package_of(symbol))
        resolver = setting.context.resolver if setting else self._facts.resolver
        found = resolver.lookup(symbol.module, symbol.path)
        if symbol.is_entry:
            found = self._source(symbol).find(symbol)
        homes = (thing.module for thing in found.things if isinstance(thing, Defined))
        cls = found.only_class()
        subclass = subclass_info(setting.context, cls) if setting and cls else None
        routine = routine_of(resolver, found, with_code=True)
        return ValueFacts(routine, (module.code for module in homes), subclass)

    def absence(self, symbol: Target) -> Iterator[Finding]:
        source = self._source(symbol)
        found, is_hosts = source.find(symbol), source is self._facts
        finding = partial(
            Finding, Kind.MISSING_IMPORT, subject=symbol, host=str(self._host), waivable=False
        )
        if not is_hosts and symbol.module in source.resolver.unreadable:
            yield finding("{found}", found=source.resolver.unreadable[symbol.module])
        elif found.exists is False:
            where = "is not in {host}" if is_hosts else "does not exist"
            yield finding("the patch refers to {subject}, which " + where, hint=source.hint(symbol))
        elif not found.things:
            wording = "the patch refers to {subject}, which cannot be read: {found}"
            yield finding(wording, found=found.doubt, certain=False)

    def missing_imports(self, symbol: Target, added: Collection[str]) -> Iterator[Finding]:
        """What loading or calling it takes from the host, also through the plugin's modules."""
        context, reach, reached = self._settings[package_of(symbol)]
        facts, reported = self._facts, set()
        for unit in reached(symbol, None):
            scanned = context.plugin.scan(unit.module)
            for site in scanned.sites if scanned else ():
                if site.unit != unit or site.kind != "import":
                    continue
                target = (
                    facts.imported_part(site.target) if site.how == "attribute" else site.target
                )
                if target is None or is_added(target, added) or facts.exists(target) is not False:
                    continue
                error = reach.error_at(site)
                exposure = min(reached(symbol, error)[unit], reach.of_site(site, error))
                if exposure < Exposure.MAY_FAIL or (target, exposure) in reported:
                    continue
                if not self._code.is_ignored(site.module, site.line, site.kind):
                    reported.add((target, exposure))
                    certain = exposure is Exposure.FAILS
                    yield Finding(
                        Kind.MISSING_IMPORT,
                        "{wanted} needs {subject}, which {host} lacks"
                        + ("" if certain else ", under a condition that cannot be decided"),
                        target,
                        wanted=f"{site.module.path}:{site.line}",
                        host=str(self._host),
                        hint=facts.hint(target),
                        certain=certain,
                    )

    def _source(self, symbol: Target) -> SourceFacts:
        setting = self._settings.get(package_of(symbol))
        return setting.context.plugin.facts if setting else self._facts
