"""The code that patches install, and whatever of their package it reaches."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from types import FunctionType
from typing import NamedTuple

from patchkit._checks.findings import Finding
from patchkit._declare import Host, Patch, PatchSet, Ref, Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.files.trees import ImportPath, module_name
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.modules import Module
from patchkit._static.plugin.ignores import Ignore, ignores_in
from patchkit._static.plugin.reach import UNDECIDED, Error, Exposure, Plugin, Reach
from patchkit._static.plugin.scanner import Owns
from patchkit._static.plugin.sites import Unit, Use
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.uses.collector import UseCollector
from patchkit._static.uses.context import AuditContext
from patchkit._static.uses.guards import Branches

Reached = Callable[[Target, Error], Mapping[Unit, Exposure]]
"""The code that loading and calling a symbol runs, with its exposure to an error."""


class CodeInRelease(NamedTuple):
    """One package of plugin code under one release."""

    context: AuditContext
    reach: Reach
    reached: Reached


class InstalledCode:
    """The plugin code that a set's patches install. It is read from source, never imported."""

    def __init__(self, patch_set: PatchSet, is_host: Owns, releases: int) -> None:
        self._patches, self._is_host = patch_set, is_host
        self.plugin = cache(lambda package: Plugin(ImportPath(only=package), is_host))
        self._collector = UseCollector(releases)
        self._running: list[dict[tuple[Target, Error], Mapping[Unit, Exposure]]] = []
        self._mentioning = cache(_mentioning)
        self._ignores = cache(ignores_in)

    def symbols(self, patch: Patch) -> list[Target]:
        """The plugin symbols that a patch refers to, or carries as functions or classes."""
        held = filter(None, map(_symbol_of, patch.change.carried))
        found = dict.fromkeys([*patch.change.references, *held])
        return [symbol for symbol in found if not self._is_host(package_of(symbol))]

    def enter(self, host: Host, facts: SourceFacts) -> dict[str, CodeInRelease]:
        """Analyse the plugin code under the next release, and return it by package."""
        by_package: dict[str, list[tuple[Patch, Target]]] = defaultdict(list)
        for patch in self._patches:
            for symbol in self.symbols(patch):
                by_package[package_of(symbol)].append((patch, symbol))
        self._running.append({})
        return {
            package: self._look(self.plugin(package), named, host, facts)
            for package, named in by_package.items()
        }

    def is_ignored(self, module: Module, line: int, kind: str) -> bool:
        return Ignore(line, kind) in self._ignores(module)

    def _look(
        self, plugin: Plugin, named: list[tuple[Patch, Target]], host: Host, facts: SourceFacts
    ) -> CodeInRelease:
        starts: dict[Target, dict[Unit, Exposure]] = {}
        for patch, symbol in named:
            # The module of a function that the patch holds has been imported without trouble.
            loaded = plugin.units(symbol, True) if symbol in patch.change.references else []
            starts[symbol] = dict.fromkeys([*loaded, *plugin.units(symbol, False)], Exposure.FAILS)
        everything = {unit: at for each in starts.values() for unit, at in each.items()}
        unguarded = Reach(plugin, facts, lambda *_: Exposure.FAILS)
        modules = {unit.module for unit in unguarded.spread(everything, None)}
        # The rest of the plugin may subclass the host's classes, and give them attributes.
        modules |= self._mentioning(plugin, package_of(named[0][1]), host.package)
        scans = filter(None, map(plugin.scan, sorted(modules)))
        context = AuditContext(plugin, list(scans), host, facts)
        context.added |= {t.name for p in self._patches if p.change.adds_name for t in p.targets}
        for patch, symbol in named:
            target = next((t for t in patch.targets if facts.covers(t) and facts.exists(t)), None)
            if target and not patch.change.edits_body:
                function = next(filter(is_function, plugin.facts.find(symbol).things), None)
                position = int(not patch.change.supplies_target)
                context.install(function and function.node, target, position)
        reach = Reach(plugin, facts, Branches(context).exposure)
        units = reach.spread(everything, None, narrow=True)
        column = len(self._running) - 1
        errors = self._collector.check(
            column, context, reach, lambda unit, _: Exposure.FAILS if unit in units else None
        )
        for symbol, error in itertools.product(starts, errors):
            self._running[-1][symbol, error] = reach.spread(starts[symbol], error, narrow=True)
        return CodeInRelease(
            context, reach, cache(lambda symbol, error: reach.spread(starts[symbol], error))
        )

    def conclude(self) -> dict[tuple[Patch, int], list[Finding]]:
        """What each patch's code would trip over in each release, once all have been entered."""
        found: dict[tuple[Patch, int], list[Finding]] = defaultdict(list)
        for rule, use, results in self._collector.results():
            for column, (conclusion, exposure, error) in enumerate(results):
                if not (conclusion and conclusion.findings) or self.is_ignored(
                    use.module, use.line, rule.kind
                ):
                    continue
                for patch in self._patches:
                    routes = (
                        self._running[column].get((symbol, error), {})
                        for symbol in self.symbols(patch)
                    )
                    at = max(
                        (route.get(use.unit, Exposure.NEVER_RUNS) for route in routes),
                        default=Exposure.NEVER_RUNS,
                    )
                    found[patch, column] += _exposed(
                        use, conclusion.findings.values(), min(at, exposure)
                    )
        return dict(found)


def _exposed(use: Use, findings: Iterable[Finding], exposure: Exposure) -> Iterator[Finding]:
    for finding in findings if exposure >= Exposure.MAY_FAIL else ():
        finding = finding._replace(place=f"{use.module.path}:{use.line}")
        if exposure is Exposure.MAY_FAIL:
            finding = finding._replace(certain=False, remark=f"{finding.remark} {UNDECIDED}")
        yield finding


def package_of(symbol: Target) -> str:
    """A symbol's top-level package."""
    return symbol.module.partition(".")[0]


def _mentioning(plugin: Plugin, package: str, word: str) -> set[str]:
    return {module_name(path) for path, _ in plugin.facts.index(package).texts_with(word)}


def _symbol_of(value: object) -> Target | None:
    value = value.__func__ if isinstance(value, classmethod | staticmethod) else value
    if isinstance(value, Ref) or not isinstance(value, FunctionType | type):
        return None
    module, name = str(value.__module__), value.__qualname__
    is_own = module.partition(".")[0] not in (*sys.stdlib_module_names, "__main__")
    is_named = is_dotted_name(module) and is_dotted_name(name)
    return Target(module, tuple(name.split("."))) if is_own and is_named else None
