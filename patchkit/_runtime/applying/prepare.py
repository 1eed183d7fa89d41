"""Takes one patch from its located target to a layer in the journal."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from patchkit._declare import Add, Host, Patch, PatchSet, Replace, Wrap
from patchkit._errors import Refusal
from patchkit._runtime.applying.locate import (
    Location,
    locate,
    place_now,
    resolve_value,
    waiting_out_cycles,
)
from patchkit._runtime.attributes.access import ABSENT
from patchkit._runtime.attributes.descriptors import LruCache, inner_layers
from patchkit._runtime.attributes.futile_writes import why_inert
from patchkit._runtime.undo.journal import JOURNAL, Slot
from patchkit._runtime.undo.stacking import Layer, Tier

_TIERS = {Add: Tier.ADD, Replace: Tier.REPLACE, Wrap: Tier.WRAP}


class Obsolete(Exception):
    """The host already has what the patch would bring."""


@dataclass(frozen=True)
class Setting:
    """What the checks need to know beside the patch."""

    patch_set: PatchSet
    host: Host
    added: Collection[str]
    engine_number: int


@dataclass(eq=False)
class Landing:
    """A checked patch. Building one may import; ``commit`` and ``withdraw`` never do."""

    location: Location
    layer: Layer
    slot: Slot | None = field(default=None, init=False)

    def commit(self, stale_original: object = ABSENT) -> None:
        """Install the layer. Copies of a ``stale_original``, from before a reload, get it too."""
        self.slot = JOURNAL.push(self.location.place, self.location.found, self.layer)
        if stale_original is not ABSENT and self.layer.aliases and self.slot.has_copies:
            self.slot.has_stale_copies = True
            JOURNAL.outdate(self.slot, stale_original)

    def withdraw(self) -> None:
        if self.slot:
            JOURNAL.pull(self.slot, self.layer)

    def displacement(self) -> str | None:
        """What has taken the patch's place, if anything has."""
        value = place_now(self.location).visible()
        if value is ABSENT:
            return f"{self.location.target} has been removed since"
        if self.slot and self.slot.shows_through(value):
            return None
        return f"{self.location.target} has since been overwritten with {_name_of(value)}"


def prepare(patch: Patch, position: int, setting: Setting) -> Landing:
    """Locate, resolve and check a patch. Raises ``NotYet``, ``Obsolete`` or ``Refusal``."""
    location = locate(patch, setting.host)
    _require_need(patch, location, setting.host)
    value = resolve_value(patch)
    # That import may have landed other patches on the same place.
    location = locate(patch, setting.host)
    _require_need(patch, location, setting.host)
    if cause := why_inert(location.place, value):
        raise Refusal(cause)
    if isinstance(patch.change, Wrap) and not callable(value):
        raise Refusal(f"its hook is a {type(value).__name__}, which cannot be called")

    slot = JOURNAL.current(location.place)
    original = slot.original if slot else location.found
    if original is ABSENT and location.found is not ABSENT:
        original = location.found
    raw = None if original is ABSENT else original
    with waiting_out_cycles():
        from patchkit._runtime.applying.checks import check_drift, check_landing

        findings = check_landing(
            patch,
            location.target,
            location.place.owner,
            raw,
            value,
            added=setting.added,
            host=str(setting.host),
        )
    if findings:
        raise Refusal("; ".join(finding.message for finding in findings))

    layer = Layer(
        f"{patch.id} (set {setting.patch_set.name})",
        location.target,
        _TIERS[type(patch.change)],
        (setting.engine_number, position),
        value,
        patch.aliases,
    )
    if drift := check_drift(setting.patch_set, patch, location.target, host=str(setting.host)):
        layer.warnings.append(drift)
    if layer.tier is Tier.REPLACE:
        layer.warnings += _losses(location, original, value)
    return Landing(location, layer)


def _require_need(patch: Patch, location: Location, host: Host) -> None:
    if isinstance(patch.change, Add) and location.found is not ABSENT:
        if rival := JOURNAL.bottom_layer(location.place, Tier.ADD):
            raise Obsolete(f"no longer needed: {rival.label} has added {location.target}")
        raise Obsolete(f"no longer needed: {host} already has {location.target}")


def _losses(location: Location, original: object, value: object) -> list[str]:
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


def _name_of(value: Any) -> str:
    if type(value) is FunctionType:
        return f"{value.__globals__.get('__name__')}:{value.__code__.co_name}"
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}:{value.__qualname__}"
    return f"a {type(value).__name__}"
