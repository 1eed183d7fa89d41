"""Finds a patch's target and its value, or says which import they wait for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchkit._declare import Host, Patch, Ref, Target
from patchkit._errors import Refusal, RequiredPatchError, describe_error
from patchkit._runtime.attributes.access import ABSENT, Place, is_module
from patchkit._runtime.attributes.descriptors import inner_layers
from patchkit._runtime.attributes.inert_writes import why_inert
from patchkit._runtime.imports.aliases import ALIASES
from patchkit._runtime.imports.inspection import Found, find, namespace_of
from patchkit._runtime.imports.watcher import WATCHER
from patchkit._suggest import nearest


class NotYet(Exception):
    """The patch can go on once ``module`` has been imported."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.is_half_imported = WATCHER.is_half_imported(module)
        event = "to finish importing" if self.is_half_imported else "to be imported"
        super().__init__(f"waits for {module} {event}")


@dataclass(frozen=True)
class Location:
    """A target that has been found, with its owner and its present value."""

    target: Target
    module: str
    place: Place
    found: Any


def module_names(patch: Patch) -> list[str]:
    """The modules of a patch's targets, with aliases resolved."""
    return [ALIASES.real_name(target.module) for target in patch.targets]


def first_module(patch: Patch) -> str | None:
    """The first module of the patch's that exists but has to be imported for an answer."""
    try:
        _search(patch)
    except NotYet as delay:
        return delay.module
    except Refusal:
        # The refusal is raised again, under the right patch's name, when the patch is located.
        return None
    return None


def locate(patch: Patch, host: Host) -> Location:
    """The first of the patch's places that exists."""
    found = _search(patch)
    if isinstance(found, Location):
        return found
    with waiting_out_cycles():
        from patchkit._runtime.applying.checks import explain_missing

    hints = (hint or explain_missing(target, host_package=host.package) for target, hint in found)
    places = " or ".join(str(target) for target, _ in found)
    raise Refusal("; ".join([f"{host} has no {places}", *dict.fromkeys(filter(None, hints))]))


def _search(patch: Patch) -> Location | list[tuple[Target, str]]:
    names = module_names(patch)
    missing = []
    for index, (target, name) in enumerate(zip(patch.targets, names, strict=True)):
        if sys.modules.get(name) is None:
            _wait_if_promising(target, name, rivals=names[index + 1 :])
            missing.append((target, ""))
            continue
        if WATCHER.is_half_imported(name):
            raise NotYet(name)
        with waiting_out_cycles():
            place = _place(sys.modules[name], target)
            found = ABSENT if place is None else _peek(place, patch)
        if place and (found is not ABSENT or patch.change.adds_name):
            return Location(target, name, place, found)
        # A field without a default is no attribute of its class, yet not missing either.
        if place and (cause := why_inert(place, None)):
            raise Refusal(cause)
        missing.append((target, _nearest_key(place) if place and place.is_entry else ""))
    return missing


def _peek(place: Place, patch: Patch) -> Any:
    if place.is_entry and not hasattr(place.owner, "keys"):
        raise Refusal(f"{patch.id} names a key of a {type(place.owner).__name__}, not of a mapping")
    return place.find()


def _nearest_key(place: Place) -> str:
    key = nearest(str(place.name), map(str, place.owner))
    return f"the nearest key is {key!r}" if key else ""


def _wait_if_promising(target: Target, name: str, rivals: list[str]) -> None:
    found = find(name)
    if found.name == name:
        # Waiting for a module that plainly lacks the name would leave a loaded one unpatched.
        if not any(rival in sys.modules for rival in rivals) or _may_define(found, target):
            raise NotYet(name)
    elif found.name and not found.is_package and found.name not in sys.modules:
        # An extension module may create its submodules when it is loaded.
        raise NotYet(found.name)


def _may_define(found: Found, target: Target) -> bool:
    if not (found.origin or "").endswith(".py"):
        return found.origin is not None
    try:
        source = Path(found.origin or "").read_text(errors="replace")
    except OSError:
        return True
    return re.search(rf"\b{target.path[0]}\b|import \*|\ndef __getattr__", source) is not None


def _place(module: object, target: Target) -> Place | None:
    owner = module
    for name in target.owner_path:
        owner = getattr(owner, name, ABSENT)
        if owner is ABSENT:
            return None
    return Place(owner, target.key if target.is_entry else target.name, target.is_entry)


def place_now(location: Location) -> Place:
    """Where the target leads today: its class or mapping may have been swapped since."""
    owner = sys.modules.get(location.module)
    for name in location.target.owner_path:
        owner = Place(owner, name).visible()
    known = location.place
    is_computed = len(location.target.owner_path) > 1 and hasattr(type(owner), "__get__")
    if owner is known.owner or owner is ABSENT or is_computed:
        return known
    place = Place(owner, known.name, known.is_entry and hasattr(owner, "keys"))
    is_subclass = place.in_class and known.owner in getattr(owner, "__mro__", ())
    return known if is_subclass and _calls_its_namesake(place) else place


def _calls_its_namesake(place: Place) -> bool:
    """Whether an overriding method mentions the method that it overrides, as through ``super``."""
    code = getattr(inner_layers(place.visible())[-1], "__code__", None)
    return code is not None and place.name in code.co_names


def resolve_value(patch: Patch, value: object) -> Any:
    """A value that the patch carries. This imports the module of a ``Ref``."""
    for places in patch.used_targets:
        for target in places:
            if WATCHER.is_half_imported(target.module):
                raise NotYet(target.module)
    if not isinstance(value, Ref):
        return value
    try:
        with waiting_out_cycles():
            WATCHER.load(value.module)
            if WATCHER.is_half_imported(value.module):
                raise NotYet(value.module)
            found = sys.modules[value.module]
            for name in value.qualname.split("."):
                found = getattr(found, name)
            return found
    except (NotYet, RequiredPatchError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise Refusal(f"loading {value} raised {describe_error(error)}") from error


@contextmanager
def waiting_out_cycles() -> Iterator[None]:
    """Turn an error that comes of a half-imported module into a wait for that module."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        subject = getattr(error, "obj", None)
        name = namespace_of(subject).get("__name__") if is_module(subject) else None
        name = error.name if isinstance(error, ImportError) else name
        if name and WATCHER.is_half_imported(name):
            raise NotYet(name) from error
        raise
