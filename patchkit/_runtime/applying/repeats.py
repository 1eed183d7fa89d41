"""One patch in the hands of several engines: it lands once, and stays until the last reverts.

A plugin may build an engine for each call, or have its module reloaded. A set's name and a patch's
id tell that it is the same patch, since a reload makes every object anew.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any
from weakref import WeakSet

from patchkit._declare import Patch, Ref
from patchkit._declare.values import spell
from patchkit._errors import Refusal
from patchkit._runtime.applying.progress import Progress
from patchkit._runtime.attributes.access import is_class, look_up
from patchkit._runtime.attributes.descriptors import inner_layers
from patchkit._runtime.imports.inspection import namespace_of
from patchkit._runtime.reporting.report import Status

_RECORDS: defaultdict[tuple[str, str], WeakSet[Progress]] = defaultdict(WeakSet)


def enrol(set_name: str, record: Progress) -> None:
    _RECORDS[set_name, record.patch.id].add(record)


def namesakes(set_name: str, record: Progress) -> list[Progress]:
    """What the other engines of this process know under the same two names."""
    return [other for other in _RECORDS[set_name, record.patch.id] if other is not record]


def landed() -> list[Progress]:
    return [record for records in _RECORDS.values() for record in records if record.effect]


def loaded_values(patch: Patch) -> tuple[object, ...]:
    """What the change carries, with each ``Ref`` as it stands now. This imports nothing."""
    return tuple(
        look_up(sys.modules.get(value.module), value.symbol.path)
        if isinstance(value, Ref)
        else value
        for value in patch.change.carried
    )


def join_repeat(set_name: str, record: Progress) -> bool:
    """Share the effect that another engine has given the patch, if one has."""
    patch = record.patch
    rivals = [
        other
        for other in namesakes(set_name, record)
        if other.effect and other.patch.targets == patch.targets and other.is_in_effect()
    ]
    values = loaded_values(patch) if rivals else ()
    is_edited = False
    for other in rivals:
        if _declaration(other.patch) != _declaration(patch):
            continue
        if _code(other.values) != _code(values):
            is_edited |= "<lambda>" not in patch.change.describe()
        elif _state(other.values) == _state(values):
            record.share(other)
            if other.is_on_loan:
                other.withdraw()
                other.status = Status.REVERTED
            return True
    if is_edited:
        raise Refusal("another engine has applied an earlier version of its code (revert that one)")
    if rivals:
        record.note(f"another engine has applied a different {patch.id} of set {set_name} there")
    return False


def _declaration(patch: Patch) -> object:
    return patch.change.describe(), patch.aliases, patch.during


def _code(values: tuple[object, ...]) -> list[object]:
    functions = [part for part in _parts(values) if type(part) is FunctionType]
    return [function.__code__.replace(co_firstlineno=1) for function in functions]


def _state(values: tuple[object, ...]) -> list[str]:
    return [spell(part) for part in _parts(values)]


def _parts(values: tuple[object, ...]) -> Iterator[object]:
    """The values, and what tells two apart that one factory or one class has made."""
    for value in values:
        layers: list[Any] = inner_layers(value)
        for layer in layers:
            yield layer
            if type(layer) is FunctionType:
                yield layer.__defaults__, layer.__kwdefaults__
                for cell in layer.__closure__ or ():
                    with suppress(ValueError):
                        yield cell.cell_contents
            elif isinstance(layer, functools.partial):
                yield layer.args, layer.keywords
            elif is_class(layer):
                yield from (inner_layers(member)[-1] for member in vars(layer).values())
            else:
                yield namespace_of(getattr(layer, "__self__", layer))
