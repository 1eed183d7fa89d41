"""The checks that the engine runs before a patch is applied.

They run inside import hooks, so they import nothing of the host, and every process pays for them,
so whole files are parsed only where neither live objects nor an excerpt give the answer.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Mapping
from types import FunctionType

from patchkit._checks import objects, rules
from patchkit._checks.bodies.judging import HostBody
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.fit import Fit, facts_of
from patchkit._declare import Patch, PatchSet, Ref, Target
from patchkit._errors import UsageError
from patchkit._static.files.lockfile import read_lock, reviewed_symbols
from patchkit._static.symbols.installed import InstalledSource


def check_patch(
    patch: Patch,
    target: Target,
    owner: object,
    original: object,
    loaded: Mapping[Ref, object],
    *,
    added: Collection[str],
    host: str,
    body: HostBody | None = None,
) -> list[Finding]:
    """The reasons to refuse a patch; none where it fits, or where the facts leave it open.

    ``original`` is the raw object in the slot, or any placeholder where the patch adds one.
    ``loaded`` holds the object behind each ``Ref`` of the change.
    """
    findings = list(rules.check_uses(patch.used_targets, _RunningHost(), added, host))
    imports = [(symbol,) for symbol in patch.change.imports]
    for finding in rules.check_uses(imports, _RunningHost(), added, host, "imports"):
        findings.append(finding._replace(kind=Kind.MISSING_IMPORT))
    package = target.module.partition(".")[0]
    fit = Fit(
        target,
        host,
        original=lambda: objects.routine_of(original),
        owner=lambda: objects.LiveClass(owner) if isinstance(owner, type) else None,
        bodies=lambda: [body] if body else [],
        added=added,
        read=lambda value: facts_of(loaded[value] if isinstance(value, Ref) else value, package),
        is_abstract=lambda: inspect.isabstract(original),
    )
    patch.change.check(fit)
    return [f for f in (*findings, *fit.findings) if f.certain and not f.is_waived_by(patch)]


def explain_missing(target: Target, *, host_package: str) -> str:
    """A clause that says where a missing name lives now, or names the nearest; else nothing."""
    moved = InstalledSource().moved(target, host_package)
    return moved or objects.nearest_loaded(target) or InstalledSource().nearest(target)


def check_drift(
    patch_set: PatchSet, patch: Patch, target: Target | None = None, *, host: str | None = None
) -> str | None:
    """What is wrong and what to do, if a body that the patch replaces or uses was not reviewed.

    ``target`` is the place where the patch is applied, and ``host`` how to name the release.
    """
    symbols = reviewed_symbols(patch, target)
    if patch_set.lock_path is None or not symbols or Kind.BODY_CHANGED in patch.waive:
        return None
    try:
        recorded = read_lock(patch_set.lock_path).records(patch_set.name, patch.id)
    except UsageError as error:
        return f"drift cannot be judged: {error}; restore that file"
    source, changed = InstalledSource(), []
    for places in symbols:
        if known := {mark for place in places for mark in recorded.get(str(place), {}).values()}:
            answers = ((p, source.is_recorded(_definition_of(p), known)) for p in places)
            # A body that is no longer in the source, or has no source, matches nothing.
            place, reviewed = next((a for a in answers if a[1] is not None), (places[0], False))
            changed += [] if reviewed else [str(place)]
    if not changed:
        return None
    return (
        f"the body of {' and '.join(changed)} in {host or patch_set.host} is not one that was "
        "reviewed; `patchkit check` shows the diff, `patchkit verify --accept` or `patchkit lock` "
        "records it as reviewed"
    )


def _definition_of(place: Target) -> Target:
    """The place that defines an imported function, so that its importer need not be parsed."""
    value = _global(place.module, ".".join(place.path))
    if type(value) is FunctionType and not place.is_entry:
        module, name = value.__module__, value.__qualname__
        if _global(module, name) is value:
            return Target.parse(f"{module}:{name}")
    return place


def _global(module: str, name: str) -> object:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


class _RunningHost:
    """Facts from the modules that are loaded, and from source for those that are not."""

    def exists(self, symbol: Target) -> bool | None:
        found = objects.loaded(symbol)
        if found is not None:
            return found
        source = InstalledSource()
        if symbol.module in sys.modules and not source.exists(Target(symbol.module)):
            return None  # made at run time, so no source speaks for it
        return source.exists(symbol)

    def hint(self, symbol: Target) -> str:
        return explain_missing(symbol, host_package=symbol.module.partition(".")[0])
