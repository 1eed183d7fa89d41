"""Whether a place in a plugin runs under one release."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache, partial

from patchkit._declare import Target
from patchkit._static.files.trees import Tree, Unreadable, module_name
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.modules import Module
from patchkit._static.plugin.conditions import all_of, negated
from patchkit._static.plugin.helpers import Helpers
from patchkit._static.plugin.scanner import Owns, scan
from patchkit._static.plugin.sites import Branch, Guard, Handled, Scan, Site, Unit
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.resolver import Resolver

UNDECIDED = "(under a condition that cannot be decided)"
Error = type | None
"""What a fault raises; ``None`` where it only has no effect."""


class Exposure(IntEnum):
    """What a missing symbol would do at some place. Guards combine to the least of theirs."""

    NEVER_RUNS = 0
    HANDLED = 1
    MAY_FAIL = 2
    FAILS = 3


def exposure_of(runs: bool | None) -> Exposure:
    """The exposure of code that runs, may run or does not run."""
    return {True: Exposure.FAILS, None: Exposure.MAY_FAIL, False: Exposure.NEVER_RUNS}[runs]


class Plugin:
    """A plugin's source, scanned once for all releases."""

    def __init__(self, tree: Tree, is_host: Owns, helpers: Collection[Target] = ()) -> None:
        self.facts = SourceFacts(tree)
        self._helpers = Helpers(self.facts.resolver, helpers)
        self._is_host = is_host
        self._scans: dict[str, Scan | None] = {}
        self.is_function = cache(self._is_function)
        self.units = cache(lambda symbol, is_import: list(self._units(symbol, is_import)))

    def _is_function(self, symbol: Target) -> bool:
        return any(map(is_function, self.facts.find(symbol).things))

    @property
    def resolver(self) -> Resolver:
        return self.facts.resolver

    def scan(self, name: str) -> Scan | None:
        if name not in self._scans:
            module = self.resolver.module(name)
            is_own = self.facts.tree.holds
            self._scans[name] = (
                scan(module, self._is_host, is_own, self._helpers) if module else None
            )
        return self._scans[name]

    def scan_file(self, path: str) -> Scan | None:
        """Scan a file by path, even one that no import can name, such as ``v0.11/fix.py``."""
        name, tree = module_name(path), self.facts.tree
        imported, _ = tree.source_of(name) or (None, None)
        if imported == path:
            return self.scan(name)
        content = tree.read(path)
        if content is None:
            raise Unreadable(f"{path} is no file, or is a link to none")
        return scan(Module(path, content), self._is_host, tree.holds, self._helpers)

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


BranchJudge = Callable[[Module, Branch, str], Exposure]
"""Whether a branch is taken, for a site that is about the given name."""


class Reach:
    """Follows a plugin's imports and calls, through the guards around them, under one release."""

    def __init__(self, plugin: Plugin, facts: SourceFacts, of_branch: BranchJudge) -> None:
        self._plugin, self._facts, self._of_branch = plugin, facts, of_branch
        self.fails_to_import = cache(self._fails_to_import)

    def error_at(self, site: Site) -> Error:
        """What Python raises at a site if its symbol is missing."""
        if site.how == "import":
            is_module = self._facts.exists(Target(site.target.module)) is False
            return ModuleNotFoundError if is_module else ImportError
        return TypeError if site.how == "fallback" else AttributeError

    def of_guards(
        self, module: Module, guards: Iterable[Guard], error: Error, name: str = ""
    ) -> Exposure:
        """The exposure of a place by its own guards alone."""
        return min((self._of_guard(module, g, error, name) for g in guards), default=Exposure.FAILS)

    def of_site(self, site: Site, error: Error) -> Exposure:
        """The exposure of a site by its own guards alone."""
        return self.of_guards(site.module, site.guards, error, site.target.name)

    def spread(
        self, starts: Mapping[Unit, Exposure], error: Error, *, narrow: bool = False
    ) -> dict[Unit, Exposure]:
        """The exposure to an error of all the code that is reached from ``starts``.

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
                # A try does not cover a function that is only handed on, to be called later.
                is_now = edge.is_import or (
                    edge.is_call and self._plugin.is_function(edge.destination)
                )
                before = reached[unit]
                if before is Exposure.HANDLED and not (is_now or self.fails_to_import(unit.module)):
                    before = Exposure.FAILS
                own = self.of_guards(scanned.module, edge.guards, error if is_now else None)
                for other in self._plugin.units(edge.destination, edge.is_import):
                    if other not in reached or min(before, own) > reached[other]:
                        reached[other] = min(before, own)
                        waiting.append(other)
        return reached

    def exposures(self, starts: Mapping[Unit, Exposure]) -> Callable[[Unit, Error], Exposure]:
        """Like ``spread``, for any error. Code that is not reached is taken to run."""
        spread = cache(partial(self.spread, starts))

        def exposure(unit: Unit, error: Error) -> Exposure:
            module = Unit(unit.module)
            loading = spread(error).get(module, Exposure.FAILS)
            is_optional = spread(ImportError).get(module) is Exposure.HANDLED
            if is_optional and self.fails_to_import(unit.module):
                loading = Exposure.HANDLED
            elif unit.name and loading is Exposure.HANDLED:
                loading = Exposure.FAILS  # the try around the import has ended by then
            return min(loading, spread(error).get(unit, Exposure.FAILS))

        return cache(exposure)

    def _fails_to_import(self, module: str) -> bool:
        scanned = self._plugin.scan(module)
        return any(
            self._facts.exists(site.target) is False
            and self.of_site(site, self.error_at(site)) is Exposure.FAILS
            for site in (scanned.sites if scanned else ())
            if site.how == "import" and not site.unit.name
        )

    def _of_guard(self, module: Module, guard: Guard, error: Error, name: str) -> Exposure:
        if isinstance(guard, Handled):
            return Exposure.HANDLED if guard.survives(error) else Exposure.FAILS
        if isinstance(guard, Branch):
            return self._of_branch(module, guard, name)
        succeeds = all_of(map(self._facts.exists, guard.tried))
        if guard.is_probe and succeeds is not False:
            return Exposure.MAY_FAIL
        # A handler may also run for a cause that has nothing to do with the host.
        return exposure_of(
            (negated(succeeds) if guard.failed else succeeds) if guard.tried else True
        )


def entry_points(plugin: Plugin, scans: Iterable[Scan]) -> set[Unit]:
    """The code that nothing in the plugin imports or calls, so the host or the user must."""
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
