"""The tools with which a kind of change turns its patch into an effect on the running host."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

from patchkit._declare import Host, Patch, PatchSet, Ref, Tier
from patchkit._declare.changes.rewrite import Rewrite
from patchkit._errors import Refusal
from patchkit._plan.settings import Selection
from patchkit._runtime.applying.during import only_during
from patchkit._runtime.applying.effects import (
    AliasEffect,
    AttributeEffect,
    ClassEffect,
    Effect,
    EntriesEffect,
)
from patchkit._runtime.applying.locate import Location, locate, resolve_value, waiting_out_cycles
from patchkit._runtime.attributes.access import ABSENT, Place, is_class, remembers
from patchkit._runtime.attributes.descriptors import LruCache, inner_layers
from patchkit._runtime.attributes.inert_writes import why_inert
from patchkit._runtime.imports.aliases import ALIASES
from patchkit._runtime.undo.journal import JOURNAL
from patchkit._runtime.undo.layers import Layer

if TYPE_CHECKING:
    from patchkit._checks.bodies.judging import HostBody


class Obsolete(Exception):
    """The host already has what the patch would bring."""


@dataclass(frozen=True)
class ApplyContext:
    """What applying a patch needs beside the patch: its set, the host and the settings."""

    patch_set: PatchSet
    host: Host
    added: Collection[str]
    engine_number: int
    allow_drift: Selection


class LiveInstaller:
    """One attempt to apply one patch.

    Any step may raise ``NotYet``, ``Obsolete`` or ``Refusal``.
    """

    def __init__(self, patch: Patch, position: int, setting: ApplyContext) -> None:
        self._patch, self._setting = patch, setting
        self._position = setting.engine_number, position
        self._label = f"{patch.id} (set {setting.patch_set.name})"
        self._loaded: dict[Ref, object] = {}

    def load(self, value: object) -> object:
        # Locate the target first, so that nothing is imported for a waiting or obsolete patch.
        self._locate()
        found = resolve_value(self._patch, value)
        if isinstance(value, Ref):
            self._loaded[value] = found
        return found

    def stack(self, value: object, tier: Tier) -> Effect:
        # Locate it again, since loading the value may have applied other patches to the same place.
        location = self._locate()
        if cause := why_inert(location.place, value):
            raise Refusal(cause)
        slot = JOURNAL.current(location.place)
        original = slot.original if slot else location.found
        if original is ABSENT:
            original = location.found
        warnings = self._check(location, original)
        if self._patch.change.discards_original:
            warnings += describe_losses(location, original, value)
        if location.place.is_entry and remembers(location.place.owner):
            warnings.append(f"{location.target} may go on giving what it had built before")
        if self._patch.during:
            value = only_during(self._patch, self._setting.host, value)
        layer = Layer(
            self._label, location.target, tier, self._position, value, self._patch.aliases, warnings
        )
        if tier is Tier.REPLACE and is_class(original) and not location.place.is_entry:
            with waiting_out_cycles():
                from patchkit._runtime.applying.body_effects import pin_super_calls

            pins = list(pin_super_calls(original, self._label, self._position, warnings))
            return ClassEffect(location, layer, original, pins)
        return AttributeEffect(location, layer)

    def add_entries(self, entries: Mapping[str, object]) -> Effect:
        location = self._locate()
        target, mapping = location.target, location.found
        if is_class(mapping) or not hasattr(mapping, "keys"):
            raise Refusal(f"{target} is no mapping")
        warnings = self._check(location, mapping)
        effects = []
        for key, value in entries.items():
            place, entry = Place(mapping, key, is_entry=True), replace(target, key=key)
            if cause := why_inert(place, value):
                raise Refusal(cause)
            if place.find() is ABSENT:
                layer = Layer(self._label, entry, Tier.ADD, self._position, value, False, warnings)
                effects.append(
                    AttributeEffect(Location(entry, location.module, place, ABSENT), layer)
                )
        if not effects:
            raise Obsolete(f"no longer needed: {target} already has all of its keys")
        return EntriesEffect(effects)

    def rewrite(self, rewrite: Rewrite) -> Effect:
        values = {name: self.load(value) for name, value in rewrite.names.items()}
        self.load(None)  # even with no names, it waits for what it uses
        with waiting_out_cycles():
            from patchkit._runtime.applying.body_effects import LiveBody

        location = self._locate()
        body = LiveBody(location, self._setting.added)
        warnings = self._check(location, location.found, body.facts)
        return body.effect(rewrite, values, self._label, self._position, warnings)

    def alias_module(self, real: str) -> Effect:
        name = self._patch.targets[0].module
        alias = ALIASES.prepare(self._label, name, real)
        if alias is None:
            raise Obsolete(f"no longer needed: {name} can be imported in {self._setting.host}")
        return AliasEffect(alias)

    def _locate(self) -> Location:
        host = self._setting.host
        location = locate(self._patch, host)
        if self._patch.change.adds_name and location.found is not ABSENT:
            if rival := JOURNAL.bottom_layer(location.place, Tier.ADD):
                raise Obsolete(f"no longer needed: {rival.label} has added {location.target}")
            raise Obsolete(f"no longer needed: {host} already has {location.target}")
        return location

    def _check(
        self, location: Location, original: object, body: HostBody | None = None
    ) -> list[str]:
        """Refuse a patch that does not fit, or has drifted. Drift that is allowed is a warning."""
        with waiting_out_cycles():
            from patchkit._runtime.applying.checks import check_drift, check_patch

            patch, setting, host = self._patch, self._setting, str(self._setting.host)
            findings = check_patch(
                patch,
                location.target,
                location.place.owner,
                None if original is ABSENT else original,
                self._loaded,
                added=setting.added,
                host=host,
                body=body,
            )
        if findings:
            raise Refusal("; ".join(finding.message for finding in findings))
        drift = check_drift(setting.patch_set, patch, location.target, host=host)
        if drift and not setting.allow_drift.match(patch.id):
            raise Refusal(f"{drift}, and PATCHKIT_ALLOW_DRIFT={patch.id} applies it regardless")
        return [drift] if drift else []


def describe_losses(location: Location, original: object, value: object) -> list[str]:
    """What a replacement throws away, other than the host's own code."""
    losses = []
    if type(original) is LruCache and not hasattr(value, "cache_clear"):
        losses.append(f"{location.target} had a cache and cache_clear; the replacement has neither")
    if stranger := _foreign_wrapper(location, original):
        losses.append(f"a wrapper that {stranger} had put on {location.target} no longer runs")
    return losses


def _foreign_wrapper(location: Location, original: Any) -> str | None:
    """The author of a wrapper that the host's source does not put there as a decorator."""
    chain = inner_layers(original)
    if len(chain) < 2 or type(innermost := chain[-1]) is not FunctionType:
        return None
    code = innermost.__code__
    first_line = linecache.getline(code.co_filename, code.co_firstlineno).lstrip()
    if not first_line.startswith(("def ", "async def ")):
        return None
    for wrapper in chain[:-1]:
        author: str = type(wrapper).__module__
        if type(wrapper) is FunctionType:
            author = wrapper.__globals__.get("__name__", "")
        package = author.partition(".")[0]
        ours = (location.module.partition(".")[0], "patchkit")
        if package not in ours and package not in sys.stdlib_module_names:
            return author
    return None
