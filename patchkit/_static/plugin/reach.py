"""Whether a place in a plugin runs under one release."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache

from patchkit._declare import Host, Target
from patchkit._static.files.trees import Tree, Unreadable, module_name
from patchkit._static.parsing.modules import Module
from patchkit._static.plugin.conditions import Conditions, all_of, negated
from patchkit._static.plugin.scanner import Owns, scan
from patchkit._static.plugin.sites import Branch, Edge, Guard, Handled, Scan, Site, Unit
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.resolver import Resolver

UNDECIDED = "(under a condition that cannot be decided)"
_CATCH_ALL = frozenset({"Exception", "BaseException"})


class Exposure(IntEnum):
    """What a missing symbol would do at some place. Guards combine to the least of theirs."""

    NEVER_RUNS = 0
    HANDLED = 1
    MAY_FAIL = 2
    FAILS = 3


def exposure_of(runs: bool | None) -> Exposure:
    return {True: Exposure.FAILS, None: Exposure.MAY_FAIL, False: Exposure.NEVER_RUNS}[runs]


class Plugin:
    """A plugin's source, scanned once for all releases."""

    def __init__(self, tree: Tree, is_host: Owns) -> None:
        self.facts = SourceFacts(tree)
        self._is_host = is_host
        self._scans: dict[str, Scan | None] = {}
        self.units = cache(lambda symbol, is_import: list(self._units(symbol, is_import)))

    @property
    def resolver(self) -> Resolver:
        return self.facts.resolver

    def scan(self, name: str) -> Scan | None:
        if name not in self._scans:
            module = self.resolver.module(name)
            is_own = self.facts.tree.holds
            self._scans[name] = scan(module, self._is_host, is_own) if module else None
        return self._scans[name]

    def scan_file(self, path: str) -> Scan | None:
        """Also one that no import can name, such as ``v0.11/fix.py``: it may be loaded by path."""
        name, tree = module_name(path), self.facts.tree
        imported, _ = tree.source_of(name) or (None, None)
        if imported == path:
            return self.scan(name)
        content = tree.read(path)
        if content is None:
            raise Unreadable(f"{path} is no file, or is a link to none")
        return scan(Module(path, content), self._is_host, tree.holds)

    def _units(self, symbol: Target, is_import: bool) -> Iterator[Unit]:
        """The code that importing the symbol runs, or that using it may run."""
        parts, module = [*symbol.module.split("."), *symbol.path], ""
        for part in parts:
            inner = f"{module}.{part}".lstrip(".")
            if not (
                self.resolver.module(inner) or self.facts.tree.entries(inner.replace(".", "/"))
            ):
                if not is_import:
                    yield Unit(module, part)
                return
            module = inner
            if is_import:
                yield Unit(module)


class Reach:
    def __init__(self, plugin: Plugin, host: Host, facts: SourceFacts) -> None:
        self._plugin, self._facts = plugin, facts
        conditions = Conditions(plugin.resolver, host)
        self._decide, self._concerns_host = (
            cache(conditions.decide),
            cache(conditions.concerns_host),
        )

    def of_site(self, site: Site) -> Exposure:
        """By the site's own guards alone."""
        exposures = (self.of_guard(site.module, guard, site.error) for guard in site.guards)
        return min(exposures, default=Exposure.FAILS)

    def spread(
        self, starts: Mapping[Unit, Exposure], *, strict: bool, narrow: bool = False
    ) -> dict[Unit, Exposure]:
        """The exposure of all the code that is reached from ``starts``.

        Unless ``strict``, an undecided test on the way counts only if it may concern the host:
        a module that is imported for one feature is still broken for that feature.
        If ``narrow``, what the top level of a module only names, as a registry does, is left out.
        """
        reached, waiting = dict(starts), list(starts)
        while waiting:
            unit = waiting.pop()
            scanned = self._plugin.scan(unit.module)
            if scanned is None:
                continue
            for edge in scanned.edges.get(unit, ()):
                is_run = edge.is_import or edge.destination.name in scanned.called
                if narrow and not (unit.name or is_run):
                    continue
                exposure = min(reached[unit], self._edge(scanned.module, edge, strict))
                for other in self._plugin.units(edge.destination, edge.is_import):
                    if other not in reached or exposure > reached[other]:
                        reached[other] = exposure
                        waiting.append(other)
        return reached

    def _edge(self, module: Module, edge: Edge, strict: bool) -> Exposure:
        exposure = Exposure.FAILS
        for guard in edge.guards:
            found = self.of_guard(module, guard, "ImportError")
            if not strict and found is Exposure.MAY_FAIL and isinstance(guard, Branch):
                found = found if self._concerns_host(module, guard.test) else Exposure.FAILS
            exposure = min(exposure, found)
        return exposure

    def of_guard(self, module: Module, guard: Guard, error: str) -> Exposure:
        if isinstance(guard, Handled):
            names = {error, "ModuleNotFoundError"} if error == "ImportError" else {error}
            return Exposure.HANDLED if guard.exceptions & (names | _CATCH_ALL) else Exposure.FAILS
        if isinstance(guard, Branch):
            decided = self._decide(module, guard.test)
            if decided is None and guard.is_assertion:
                return exposure_of(None if self._concerns_host(module, guard.test) else True)
            return exposure_of(decided if guard.outcome else negated(decided))
        if not guard.tried:
            return exposure_of(None if guard.failed else True)
        succeeds = all_of(map(self._facts.exists, guard.tried))
        return exposure_of(negated(succeeds) if guard.failed else succeeds)


def entry_points(plugin: Plugin, scans: Iterable[Scan]) -> set[Unit]:
    """The code that nothing in the plugin leads to, so that the host or the user must."""
    scans = list(scans)
    units = {Unit(s.module.name) for s in scans} | {
        x.unit for s in scans for x in (*s.sites, *s.foreign_patches)
    }
    units |= {unit for s in scans for unit in s.edges}
    callers = defaultdict(set)
    for edge in (edge for s in scans for edges in s.edges.values() for edge in edges):
        for unit in plugin.units(edge.destination, edge.is_import):
            # A package is imported before its own modules can import it.
            if not (edge.is_import and f"{edge.source.module}.".startswith(f"{unit.module}.")):
                callers[unit].add(edge.source)
    return {unit for unit in units if not callers[unit] - {unit}}
