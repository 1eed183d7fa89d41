"""The code that patches install, and whatever of their package it reaches."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType
from typing import NamedTuple

from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Host, Patch, PatchSet, Ref, Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.files.trees import ImportPath, module_name
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.modules import Module
from patchkit._static.plugin.ignores import Ignore, ignores_in
from patchkit._static.plugin.reach import UNDECIDED, Exposure, Plugin, Reach
from patchkit._static.plugin.scanner import Owns
from patchkit._static.plugin.sites import Unit, Use
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.uses.scene import Scene
from patchkit._static.uses.survey import Exposed, Survey

Reached = Mapping[Unit, Exposure]


class CodeInRelease(NamedTuple):
    """One package of plugin code under one release."""

    scene: Scene
    reach: Reach
    reached: Mapping[Target, Reached]
    """From each symbol that a patch names or holds."""


class InstalledCode:
    """Reads it from source, because importing it would import the host."""

    def __init__(self, patch_set: PatchSet, is_host: Owns, releases: int) -> None:
        self._patches, self._is_host = patch_set, is_host
        self.plugin = cache(lambda package: Plugin(ImportPath(only=package), is_host))
        self._survey = Survey(releases)
        self._running: list[dict[Target, Reached]] = []
        self._mentioning = cache(_mentioning)
        self._ignores = cache(ignores_in)

    def symbols(self, patch: Patch) -> list[Target]:
        """Those of plugin code. A function or class that the patch holds goes by its own name."""
        held = filter(None, map(_symbol_of, patch.change.carried))
        found = dict.fromkeys([*patch.change.references, *held])
        return [symbol for symbol in found if not self._is_host(package_of(symbol))]

    def enter(self, host: Host, facts: SourceFacts) -> dict[str, CodeInRelease]:
        """Look at it under the next release."""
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
        reach, reached, running = Reach(plugin, host, facts), {}, self._running[-1]
        for patch, symbol in named:
            # The module of a function that the patch holds has been imported without trouble.
            loaded = plugin.units(symbol, True) if symbol in patch.change.references else []
            starts = dict.fromkeys([*loaded, *plugin.units(symbol, False)], Exposure.FAILS)
            reached[symbol] = reach.spread(starts, strict=True)
            running[symbol] = reach.spread(starts, strict=True, narrow=True)
        units = {unit for symbol in reached for unit in running[symbol]}
        modules = {unit.module for each in reached.values() for unit in each}
        # The rest of the plugin may subclass the host's classes, and give them attributes.
        modules |= self._mentioning(plugin, package_of(named[0][1]), host.package)
        scans = filter(None, map(plugin.scan, sorted(modules)))
        scene = Scene(plugin, list(scans), host, facts)
        scene.added |= {t.name for p in self._patches if p.change.adds_name for t in p.targets}
        for patch, symbol in named:
            target = next((t for t in patch.targets if facts.covers(t) and facts.exists(t)), None)
            if target and not patch.change.edits_body:
                function = next(filter(is_function, plugin.facts.find(symbol).things), None)
                position = int(not patch.change.supplies_target)
                scene.install(function and function.node, target, position)
        column = len(self._running) - 1
        self._survey.look(column, scene, reach, lambda u: Exposure.FAILS if u in units else None)
        return CodeInRelease(scene, reach, reached)

    def conclude(self) -> dict[tuple[Patch, int], list[Finding]]:
        """What each patch's code would trip over in each release, once all have been entered."""
        found: dict[tuple[Patch, int], list[Finding]] = defaultdict(list)
        for use, results in self._survey.results():
            for column, result in enumerate(results):
                if result.conclusion and result.conclusion.message:
                    for patch in self._patches:
                        routes = (self._running[column][symbol] for symbol in self.symbols(patch))
                        exposures = (route.get(use.unit, Exposure.NEVER_RUNS) for route in routes)
                        at = max(exposures, default=Exposure.NEVER_RUNS)
                        found[patch, column] += self._findings(use, result, at)
        return dict(found)

    def _findings(self, use: Use, result: Exposed, at: Exposure) -> Iterator[Finding]:
        exposure, found = min(at, result.exposure), result.conclusion
        if not found or exposure < Exposure.MAY_FAIL:
            return
        if not self.is_ignored(use.module, use.line, use.kind):
            place, is_sure = f"{use.module.path}:{use.line}", exposure is Exposure.FAILS
            message = f"{place}: {found.message}" + ("" if is_sure else f" {UNDECIDED}")
            yield Finding(Kind(use.kind), message, is_sure and bool(found.certain))


def package_of(symbol: Target) -> str:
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
